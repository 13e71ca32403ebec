"""The text side of generation: tokenizers, chat templates, stop strings, schemas and tool calls.

Nothing here uses the device. For a folder the rules are transformers', and for a GGUF file they
are llama.cpp's.
"""

from lapilli.generate.text.folder import from_folder
from lapilli.generate.text.generation_config import GenerationConfig
from lapilli.generate.text.gguf import from_gguf, ids_only
from lapilli.generate.text.parser import AnswerFormat
from lapilli.generate.text.prompts import PromptBuilder
from lapilli.generate.text.schemas import Constraint, Grammar
from lapilli.generate.text.stream import TextStream, stop_strings
from lapilli.generate.text.tokenizer import Tokenizer
from lapilli.generate.text.tools import ToolCall

__all__ = [
    "AnswerFormat",
    "Constraint",
    "GenerationConfig",
    "Grammar",
    "PromptBuilder",
    "TextStream",
    "Tokenizer",
    "ToolCall",
    "from_folder",
    "from_gguf",
    "ids_only",
    "stop_strings",
]
