"""Parameter names in error messages."""

from brain_decoding.errors import InputError, format_parameters

MESSAGE = "`data.window` is 2. Set `data.window` to auto, or omit `ckpt_path`."


def test_error_lists_each_parameter_once():
    assert InputError(MESSAGE).parameters == ["data.window", "ckpt_path"]


def test_interface_applies_its_own_spelling():
    expected = "--data.window is 2. Set --data.window to auto, or omit --ckpt_path."
    assert format_parameters(MESSAGE, "--{}".format) == expected
