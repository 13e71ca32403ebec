"""The error with which the interpreter gives up on a dispatch."""

from lapilli.engine.bindings.emulated.lanes import Site


class DispatchRefusedError(Exception):
    """A dispatch needs what the card lacks, or more time than the interpreter allows.

    The binding turns it into a `LimitError`. Its reason continues a sentence that starts with the
    kernel's name, and its site is that of the loop at fault, if there is one.
    """

    def __init__(self, reason: str, site: Site = ()) -> None:
        super().__init__(reason)
        self.site = site
