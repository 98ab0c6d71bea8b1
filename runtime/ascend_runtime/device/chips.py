"""Which accelerator a SoC belongs to, divided as vllm-ascend divides them."""

_BY_CODE = {
    "A2": range(220, 226),
    "A3": range(250, 257),
    "A5": range(260, 261),
    "310P": range(200, 206),
}
_BY_NAME = {
    "A2": ("910b",),
    "A3": ("910_93", "910c"),
    "A5": ("950",),
    "310P": ("310p",),
}


def of_code(soc_code: int) -> str | None:
    """From the number that torch-npu reports."""
    return next((chip for chip, codes in _BY_CODE.items() if soc_code in codes), None)


def of_name(soc_version: str) -> str | None:
    """From a name such as ascend910_9391, which is how an image says what it was built for."""
    name = soc_version.strip().lower().removeprefix("ascend")
    return next((chip for chip, starts in _BY_NAME.items() if name.startswith(starts)), None)
