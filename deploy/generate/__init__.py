"""Makes the files that are committed and not edited. `python -m deploy.generate` writes them."""

import json
import textwrap
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.generate.dashboard import build_dashboard

ROOT = Path(__file__).parents[2]

_RULE_HEAD = """\
# Made from deploy/prometheus/rules.yaml by `python -m deploy.generate`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: warmroute
spec:
"""


def generated_files() -> dict[Path, str]:
    dashboard = json.dumps(build_dashboard(), cls=JSONEncoder, indent=1, sort_keys=True)
    rules = (ROOT / "deploy/prometheus/rules.yaml").read_text(encoding="utf-8")
    return {
        ROOT / "deploy/grafana/warmroute.json": dashboard + "\n",
        ROOT / "k8s/components/monitoring/rules.yaml": _RULE_HEAD + textwrap.indent(rules, "  "),
    }
