"""The table of compiler options."""

import pytest

from jitcache.toolchain import options


def test_no_spelling_is_in_two_rows():
    names = [name for spec in options.TABLE for name in spec.names]
    assert len(names) == len(set(names))


def test_a_long_name_has_the_traits_of_the_short_one():
    parsed = list(options.parse(["--system-include", "a,b", "--generate-code=x", "-unknown"]))
    assert [str(option) for option in parsed] == ["-isystem=a", "-isystem=b", "-gencode=x", "-unknown"]
    assert [option.has(options.FOLDER) for option in parsed] == [True, True, False, False]
    assert options.ARCH_FLAGS == ("-arch", "-code", "-gencode")


@pytest.mark.parametrize(
    ("words", "is_mentioned", "is_on"),
    [
        ("-rdc=true", True, True),
        ("-O3 --relocatable-device-code true", True, True),
        ("-dc", True, True),
        ("--device-c", True, True),
        ("-rdc=false", True, False),
        ("-Xptxas -dc", False, False),
        ("--device-debug", False, False),
    ],
)
def test_relocatable_code_in_every_spelling(words, is_mentioned, is_on):
    assert options.mentions(words.split(), options.RELOCATABLE) == is_mentioned
    assert options.is_relocatable(words.split()) == is_on
