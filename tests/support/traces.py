"""Small trace files, and the commands that read them."""

import json

from click.testing import CliRunner

from warmroute_cli.main import main


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def hashed(time_s, ids, block_size=512, output=10, **fields):
    sizes = {"input_length": len(ids) * block_size + 1, "output_length": output}
    size = {} if block_size == 512 else {"block_size": block_size}
    return {"timestamp": time_s * 1000, **sizes, "hash_ids": [*ids, 10**9], **size, **fields}


def invoke(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def found_by(*arguments):
    result = invoke(*arguments, "--json")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)
