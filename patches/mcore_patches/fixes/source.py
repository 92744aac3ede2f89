"""Links to the upstream code that a patch is about."""


def upstream(release: str, module_name: str) -> str:
    """The module's file at the tag of a release that has the fault."""
    path = module_name.replace(".", "/")
    return f"https://github.com/NVIDIA/Megatron-LM/blob/core_v{release}/{path}.py"
