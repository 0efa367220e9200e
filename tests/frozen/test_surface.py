import re
import shlex

import pytest

from tests.commands import ANSWERS, ROOT
from tests.frozen.surface import commands, frozen, surface
from tests.manual.reader import PAGES, steps

pytestmark = pytest.mark.slow


def test_no_public_name_goes_and_each_new_one_is_recorded():
    present, promised = surface(), frozen()
    assert not sorted(promised - present), "programs rely on these"
    assert not sorted(present - promised), "run `python -m tests.frozen.surface`"


def test_every_command_has_its_json_keys_recorded():
    assert ANSWERS.keys() == dict(commands()).keys()


def test_every_command_in_the_docs_parses():
    """`make test-docs` runs them."""
    known, count = dict(commands()), 0
    for page in PAGES:
        for text in (text for language, text in steps(page) if language == "sh"):
            for line in re.findall(r"(?:^|&& )tensorbid ([^&|#]+)", text):
                (name,) = (name for name in known if f"{line} ".startswith(f"{name} "))
                known[name].make_context(name, shlex.split(line.removeprefix(name)))
                count += 1
    assert count > 40


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_in_the_docs_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in (re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings)
