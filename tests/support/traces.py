"""Small trace files, and the commands that read them."""

import csv
import json

from click.testing import CliRunner

from warmroute_cli.main import main
from warmroute_loadtest.traces.load import TraceConfig, load_trace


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


def refusal(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 1, result.output
    return result.stderr


def notes_of(found):
    return " ".join(found["notes"])


def write_table(path, rows, separator=","):
    """Lists and objects go into their cells as JSON."""
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=separator)
        writer.writeheader()
        for row in rows:
            writer.writerow(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
            )
    return path


def requests_in(path, **options):
    return load_trace(TraceConfig(str(path), **options)).requests
