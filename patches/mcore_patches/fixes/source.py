"""The upstream code that patches are about."""

MLA = "megatron.core.transformer.multi_latent_attention"
DSA = "megatron.core.transformer.experimental_attention_variant.dsa"
ABSORBED = "megatron.core.transformer.experimental_attention_variant.absorbed_mla"


def upstream(release: str, module_name: str) -> str:
    """The module's file at the tag of a release that has the fault."""
    path = module_name.replace(".", "/")
    return f"https://github.com/NVIDIA/Megatron-LM/blob/core_v{release}/{path}.py"
