"""The record of a folder of `rounds`."""

import pytest

from nemo_mwpo import UserError
from nemo_mwpo.runs.rounds import RECORD, RoundsRecord


@pytest.mark.parametrize(("text", "cause"), [('{"format": 2}', "from a later release"), ("{", "or is damaged")])
def test_a_record_that_cannot_be_read_gets_one_cause(tmp_path, text, cause):
    (tmp_path / RECORD).write_text(text)
    with pytest.raises(UserError, match=cause) as error:
        RoundsRecord.read(tmp_path)
    assert "UserError" not in str(error.value)
