import inspect

import pytest
from race_corpus import CORPUS

from torchferry import sim

pytestmark = [pytest.mark.race_corpus, pytest.mark.parametrize("name", CORPUS), pytest.mark.filterwarnings("ignore")]


def marked_line(program, mark):
    lines, start = inspect.getsourcelines(program)
    [offset] = [offset for offset, line in enumerate(lines) if line.endswith(f"# {mark}\n")]
    return inspect.getsourcefile(program), start + offset


def test_the_racy_program_gets_one_report_with_its_lines(name, tmp_path):
    program, kind, shape, dtype = CORPUS[name]
    with pytest.raises(sim.RaceError) as caught, sim.check():
        program(False, tmp_path)
    assert caught.value.__cause__ is None
    [race] = caught.value.races
    assert (race.kind, race.shape, race.dtype) == (kind, shape, dtype)
    for access, mark in ((race.first, "first"), (race.second, "second")):
        file, line = marked_line(program, mark)
        assert access.frame[:2] == (file, line)
        assert f"{file}:{line} " in str(caught.value)


def test_its_twin_gets_none(name, tmp_path):
    with sim.check() as report:
        CORPUS[name][0](True, tmp_path)
    assert report.races == []
