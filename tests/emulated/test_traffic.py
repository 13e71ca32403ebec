"""The counts of sectors and bank conflicts are the textbook's."""

import numpy as np
import pytest

from scripts.stubs import traffic
from tests.emulated.kernels import binding_of, launch


@pytest.mark.parametrize(
    ("stride", "sectors", "passes"), [(1, 4, 1), (2, 8, 2), (3, 12, 1), (32, 32, 32), (0, 1, 1)]
)
def test_a_stride_costs_its_known_sectors_and_passes(stride, sectors, passes):
    binding = binding_of("nvidia-ampere")
    with binding.sampling_traffic() as samples, binding.collecting_hazards():
        launch(f"s[l * {stride}u] = x[l * {stride}u];", np.zeros(2048, "f4"), binding=binding)
    (read,), (write,) = samples[0].traffic.buffers.values(), samples[0].traffic.shared.values()
    assert read.requests == 4  # two subgroups of the first workgroup, and two of the last
    assert (read.sectors / read.requests, write.passes / write.phases) == (sectors, passes)


def test_the_script_counts_the_bytes_of_two_rows_of_a_norm():
    (report,) = traffic.reports("nvidia-ampere", "rms_norm")
    rows = {tuple(line.split()[1:3]): line.split()[3:] for line in report.splitlines()}
    assert rows["y", "write"] == ["32.0", "32.0", "100%", "4.0"]
