"""sentence-transformers' settings files. Each key is honoured, known to be harmless, or refused."""

from lapilli.io.config import Config
from lapilli.models.files import ModelFiles

_FORMER_NAMES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_ARGUMENTS = "model_args model_kwargs tokenizer_args processor_kwargs config_args config_kwargs"
# These choose how PyTorch loads and runs a model, and not what it computes.
_LOADING = "attn_implementation torch_dtype dtype trust_remote_code device_map add_pooling_layer"
_USUAL_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}


def encoder_settings(files: ModelFiles, folder: str) -> Config:
    name = f"{folder}sentence_bert_config.json"
    if files.find("modules.json") and not files.find(name):
        former = (f"{folder}sentence_{kind}_config.json" for kind in _FORMER_NAMES)
        name = next(filter(files.find, former), name)
    settings = files.optional_config(name)
    task = settings.get("transformer_task", str, "feature-extraction")
    method, output = _USUAL_OUTPUTS.get(task, (None, None))
    usual = {"transformer_task": output and task, "module_output_name": output}
    text = {"modality_config": {"text": {"method": "forward", "method_output_name": method}}}
    settings.refuse_unknown(f"max_seq_length do_lower_case unpad_inputs {_ARGUMENTS}", usual | text)
    for key in ("model_args", "model_kwargs"):
        settings.section(key).refuse_unknown(_LOADING)
    return settings


def model_settings(files: ModelFiles) -> Config:
    settings = files.optional_config("config_sentence_transformers.json")
    settings.refuse_unknown(
        "__version__ model_type prompts default_prompt_name similarity_fn_name truncate_dim "
        "activation_fn keep_in_fp32_modules"
    )
    return settings
