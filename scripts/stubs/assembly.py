"""Finding a kernel's hot loop in what RADV, ANV and NVK print, and counting its instructions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx

DUMPS = {"RADV_DEBUG": "asm,cs,nocache", "INTEL_DEBUG": "cs", "NAK_DEBUG": "print"}
_START = re.compile(r"^(?=disasm:|Native code for|NAK IR)", re.MULTILINE)
_LABEL = re.compile(r"^(?:(BB\d+|LABEL\d+):|block\S* \d+ (L\d+))")
_INSTRUCTION = re.compile(r"; [0-9a-f]{8}|\{ align1 |// delay=")
_TARGET = re.compile(r"(?:branch\w* |JIP: +|jmpi\S* +|bra \S+ )(BB\d+|LABEL\d+|L\d+)")
_NO_FALL = re.compile(r"^\s*(s_branch|s_endpgm|bra pT|exit|else)\b")
MATRIX = re.compile(r"\bv_wmma|\bdpas\.|\bhmma\.")
_DOTS = re.compile(r"\bdp4a\((\d+)\)|\bv_dot4|\bidp4")


class Loop(NamedTuple):
    """One way round a loop, by one subgroup. Inner loops count once."""

    lanes: int
    instructions: int
    multiply_adds: int  # of all lanes; those of matrix or integer-dot instructions alone, if any

    @property
    def cost(self) -> float:
        """Instructions for each multiply-add of one lane, which is fair across subgroup sizes."""
        return self.instructions * self.lanes / self.multiply_adds


@dataclass
class _Block:
    label: str = ""
    lines: list[str] = field(default_factory=list)


def hot_loop(dump: str) -> Loop:
    """The round with the most multiply-adds in any loop, by the shortest way that has them all."""
    shaders = [text for text in _START.split(dump) if _INSTRUCTION.search(text)]
    loops = [loop for text in shaders for loop in _loops(text)]
    return max(loops, key=lambda loop: (loop.multiply_adds, -loop.instructions))


def _loops(text: str) -> Iterator[Loop]:
    blocks = _blocks(text)
    # Beside these instructions, the float multiply-adds only scale the products.
    counted = next((kind for kind in (MATRIX, _DOTS) if kind.search(text)), _INSTRUCTION)
    simd = re.search(r"SIMD(\d+) shader", text)
    lanes = int(simd[1]) if simd else 32 if re.search(r"exec_lo|delay=", text) else 64
    work = [
        sum(_multiply_adds(line, lanes) for line in b.lines if counted.search(line)) for b in blocks
    ]
    graph = _graph(blocks)
    dominator = networkx.immediate_dominators(graph, 0)
    tree = networkx.DiGraph((above, block) for block, above in dominator.items() if above != block)
    back = [
        (a, b) for a, b in graph.edges if b in tree and a in tree and networkx.has_path(tree, b, a)
    ]
    graph.remove_edges_from(back)
    # An inner loop whose test comes first would else be a dead end.
    graph.add_edges_from(
        (tail, out)
        for tail, head in back
        for body in [_between(graph, head, tail)]
        for out in {o for block in body for o in graph[block]} - body
        if not networkx.has_path(graph, out, tail)
    )
    for tail, head in back:
        best: dict[int, tuple[int, int]] = {}
        body = graph.subgraph(_between(graph, head, tail))
        for block in networkx.topological_sort(body):
            done, spent = max((best[before] for before in body.pred[block]), default=(0, 0))
            best[block] = done + work[block], spent - len(blocks[block].lines)
        if best[tail][0]:
            yield Loop(lanes, -best[tail][1], best[tail][0])


def _between(graph: "networkx.DiGraph[int]", head: int, tail: int) -> set[int]:
    return {head, tail} | networkx.descendants(graph, head) & networkx.ancestors(graph, tail)


def _blocks(text: str) -> list[_Block]:
    blocks = [_Block()]
    for line in text.splitlines():
        if label := _LABEL.match(line):
            blocks.append(_Block(label[1] or label[2]))
        elif _INSTRUCTION.search(line):
            blocks[-1].lines.append(line)
            if _TARGET.search(line):
                blocks.append(_Block())
    return blocks


def _graph(blocks: list[_Block]) -> "networkx.DiGraph[int]":
    places = {block.label: place for place, block in enumerate(blocks)}
    graph: networkx.DiGraph[int] = networkx.DiGraph()
    graph.add_nodes_from(range(len(blocks)))
    for place, block in enumerate(blocks):
        last = block.lines[-1] if block.lines else ""
        if (target := _TARGET.search(last)) and "endif" not in last:
            graph.add_edge(place, places[target[1]])
        if not _NO_FALL.match(last) and place + 1 < len(blocks):
            graph.add_edge(place, place + 1)
    return graph


def _multiply_adds(line: str, lanes: int) -> int:
    if shape := re.search(r"v_wmma\w*_(\d+)x(\d+)x(\d+)|hmma\.m(\d+)n(\d+)k(\d+)", line):
        m, n, k = (int(size) for size in shape.groups() if size)
        return m * n * k
    if systolic := re.search(r"dpas\.(\d+)x(\d+)\((\d+)\)", line):
        depth, rows, columns = map(int, systolic.groups())
        return 2 * depth * rows * columns
    if intel := re.search(r"\bmad\((\d+)\) +\S+F ", line):
        return int(intel[1])
    if dots := _DOTS.search(line):
        return 4 * int(dots[1] or lanes)
    single = re.findall(r"\bv_(?:dual_)?(?:fma|fmac|mad|mac)_(?:mix_)?f32|\bffma", line)
    return lanes * (len(single) + 2 * len(re.findall(r"\bv_dot2|\bv_pk_fma|\bhfma2", line)))
