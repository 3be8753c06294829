"""An artifact behaves as Python programmers expect a value to."""

import copy
import pickle

import pytest
from support import ARCH, store

import jitcache
from jitcache import Artifact, UsageError, build


class Subclass(Artifact):
    pass


def test_it_is_hashable_and_equal_to_the_same_build_from_another_cache(cache):
    compiled, from_memory, other = (build(store(value), arch=ARCH) for value in (1, 1, 2))
    assert (compiled.origin, from_memory.origin) == ("compiled", "memory")
    copies = [pickle.loads(pickle.dumps(compiled, protocol)) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    assert {compiled: 1}[from_memory] == 1 and len({compiled, from_memory, other, copy.copy(compiled), *copies}) == 2
    assert compiled != compiled._replace(image=other.image) and compiled != "an artifact"
    assert all(tuple(each) == tuple(compiled) for each in copies)


def test_it_formats_as_one_value():
    artifact = build(store(1), arch=ARCH)
    assert "%s" % artifact == "%r" % artifact == f"{artifact}" == repr(artifact)  # noqa: UP031
    assert repr(artifact).startswith(f"<Artifact cubin sm_90 {artifact.key[:8]} ")


def test_it_cannot_be_changed_and_still_works_as_a_named_tuple():
    artifact = build(store(1), arch=ARCH)
    with pytest.raises(AttributeError):
        artifact.image = b""
    image, key, *rest = artifact
    assert (image, key, len(rest), artifact[2], artifact[-1]) == (
        artifact.image,
        artifact.key,
        11,
        "cubin",
        artifact.recipe,
    )
    assert Artifact(*artifact) == Artifact(**artifact._asdict()) == Artifact._make(artifact) == artifact
    assert (artifact._replace(log="new").log, artifact.log) == ("new", "")
    assert artifact.index("cubin") == 2 and type(copy.copy(Subclass(*artifact))._replace(log="")) is Subclass
    with pytest.raises(ValueError, match="no field called colour"):
        artifact._replace(colour="red")


def test_hasattr_answers_where_a_listing_cannot_be_made():
    artifact = build(store(1), arch=ARCH, target="ptx")
    assert {name for name in dir(artifact) if not hasattr(artifact, name)} == {"sass"}
    assert not hasattr(jitcache.Module(artifact), "sass")
    with pytest.raises(UsageError, match="holds no machine code") as caught:
        _ = artifact.sass
    copied = pickle.loads(pickle.dumps(caught.value))
    assert (type(copied), str(copied), type(caught.value).__name__) == (UsageError, str(caught.value), "UsageError")
