"""The line parser against arbitrary bytes, and against MLflow's rule for a line."""

import io
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_ddp_ext.tracking.filestore import points
from monai_ddp_ext.tracking.filestore.points import MetricReader
from monai_ddp_ext.tracking.migrate.point_rows import parse

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
line = st.builds(
    lambda time, value, step: f"{time} {value} {step}\n".encode(),
    st.integers(1_712_000_000_000, 1_712_900_000_000),
    st.floats(),
    st.integers(-5, 10**7),
)
pieces = [b" ", b"\n", b"\r", b"\t", b"\0", b".", b"-", b"e", b"0", b"5", b"1712000000000", b"nan", b"_", b"\xc2\x85"]
noise = st.lists(st.one_of(line, st.sampled_from(pieces), st.binary(max_size=6)), max_size=25).map(b"".join)


def read(data, of_model=False):
    reader = MetricReader(io.BytesIO(data), of_model)
    return b"".join(reader), reader


def as_mlflow_reads(data):
    for text in data.decode().splitlines():
        fields = text.strip().split(" ")
        assert len(fields) in (2, 3, 5)
        yield int(fields[0]), float(fields[1]), int(fields[2]) if len(fields) > 2 else 0


@seeded
@given(noise)
def test_whatever_the_bytes_the_result_is_readable_and_final(data):
    kept, reader = read(data)
    assert len(list(as_mlflow_reads(kept))) == reader.points
    assert bool(reader.flaws) == (kept != data)
    again, second = read(kept)
    assert again == kept and not second.flaws
    limits = Counter()
    assert len(parse(kept, limits)) + limits["huge_number"] == reader.points


@seeded
@given(st.lists(line, max_size=20))
def test_sound_lines_keep_their_bytes(lines):
    kept, reader = read(b"".join(lines))
    assert kept == b"".join(lines) and not reader.flaws


@seeded
@given(st.lists(line, max_size=3), line, st.integers(0, 60), st.integers(0, 3), st.lists(line, max_size=3))
def test_a_torn_write_costs_exactly_its_own_point(before, torn, length, zeros, after):
    fragment = torn[:-1][:length] + bytes(zeros)
    assert read(b"".join([*before, fragment, *after]))[0] == b"".join(before + after)


@seeded
@given(noise)
def test_the_fast_path_agrees_with_the_slow_one(data):
    fast = read(data)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(points, "_all_usual", lambda *_: False)
        assert read(data)[0] == fast


@pytest.mark.parametrize("size", [7, 24, 25, 26, 64])
def test_blocks_may_end_anywhere(size, monkeypatch):
    monkeypatch.setattr(points, "BLOCK_BYTES", size)
    sound = b"1712000000000 0.53125 1\r\n" * 5
    kept, reader = read(sound + b"oops\n" + sound + b"17120")
    assert kept == sound * 2 and reader.resume == len(sound) * 2 + 5
    assert [(flaw.kind, flaw.line) for flaw in reader.flaws] == [("bad_line", 6), ("cut_line", 12)]


def test_a_cut_line_before_one_with_a_dataset_invents_nothing():
    whole = b"1712000000100 1.0 6 cases 1a2b3c4d\n"
    assert read(b"1712000000000 0.1" + whole)[0] == whole


def test_a_models_lines_carry_a_run():
    sound = b"1712000000000 0.5 1 " + b"a" * 32 + b"\n"
    assert read(sound + sound[:30] + sound + b"1712000000000 0.5 1\n", of_model=True)[0] == sound * 2


def test_endless_damage_makes_a_bounded_report():
    _, reader = read(b"1712000000000 0.5 1\nbad\n" * 5000)
    assert reader.points == 5000 and len(reader.flaws) == points.MAX_FLAWS and reader.flaws[-1].last_line == 10_000
