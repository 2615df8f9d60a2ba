import json
import logging

import pytest

from tests.support.stand_ins import BODY, PATH, failing, gateway_for
from warmroute_cli.logs import FORMATS


@pytest.fixture
async def lines_in(servers, caplog, no_tokenizer):
    """Gives the log of one failed request, in a format."""

    async def run(format):
        gateway = await gateway_for(servers, failing(500))
        caplog.clear()
        caplog.set_level(logging.WARNING)
        caplog.handler.setFormatter(FORMATS[format]("gateway"))
        await gateway.post(PATH, BODY, headers={"x-request-id": 'a"b'})
        return caplog.text.splitlines()

    return run


async def test_json_lines_have_the_request_id_and_its_fields(lines_in):
    failure, summary = map(json.loads, await lines_in("json"))
    assert failure["request_id"] == summary["request_id"] == 'a"b'
    assert (summary["status"], summary["replica"], summary["path"]) == (500, "r0", PATH)


async def test_plain_lines_have_the_request_id(lines_in):
    assert ['gateway WARNING [a"b] ' in line for line in await lines_in("plain")] == [True, True]
