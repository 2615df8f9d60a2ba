"""The dashboard's three kinds of panel, in one style."""

import string
from collections.abc import Mapping
from typing import Self

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models.dashboard import (
    DataSourceRef,
    DataTransformerConfig,
    DynamicConfigValue,
    FieldColorModeId,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
SHARE = "percentunit"


def _query(place: int, expression: str) -> prometheus.Dataquery:
    letter = string.ascii_uppercase[place]
    return prometheus.Dataquery().datasource(SOURCE).ref_id(letter).expr(expression)


class Graph(timeseries.Panel):
    def __init__(self, title: str, meaning: str, unit: str, lines: Mapping[str, str]) -> None:
        """`lines` has each query under its legend."""
        super().__init__()
        self.title(title).description(meaning).datasource(SOURCE).unit(unit).min(0)
        self.span(8).height(8).line_width(2).show_points(options.VisibilityMode.NEVER)
        self.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI))
        self.legend(
            common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
        )
        if unit == SHARE:
            self.max(1)
        for place, (legend, expression) in enumerate(lines.items()):
            self.with_target(_query(place, expression).range().legend_format(legend))

    def stacked(self) -> Self:
        stacking = common.StackingConfig().mode(options.StackingMode.NORMAL)
        return self.stacking(stacking).fill_opacity(70).line_width(0)

    def coloured(self, colours: Mapping[str, str]) -> Self:
        for legend, colour in colours.items():
            fixed = {"mode": "fixed", "fixedColor": colour}
            self.override_by_name(legend, [DynamicConfigValue("color", fixed)])
        return self


def figure(title: str, meaning: str, unit: str, expression: str) -> stat.Panel:
    panel = stat.Panel().title(title).description(meaning).datasource(SOURCE).unit(unit)
    panel.span(4).height(4).no_value("unknown").graph_mode(options.BigValueGraphMode.NONE)
    panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.FIXED).fixed_color("text"))
    panel.reduce_options(common.ReduceDataOptions().calcs(["last"]))
    return panel.with_target(_query(0, expression).instant())


def grid(title: str, meaning: str, columns: Mapping[str, tuple[str, str]]) -> table.Panel:
    """`columns` has a unit and a query under each heading. Rows are joined on their labels."""
    panel = table.Panel().title(title).description(meaning).datasource(SOURCE).span(24).height(8)
    headings = {}
    for place, (heading, (unit, expression)) in enumerate(columns.items()):
        query = _query(place, expression).instant().format(PromQueryFormat.TABLE)
        panel.with_target(query).override_by_name(heading, [DynamicConfigValue("unit", unit)])
        headings[f"Value #{query.build().ref_id}"] = heading
    tidy = {"excludeByName": {"Time": True}, "renameByName": headings}
    panel.with_transformation(DataTransformerConfig("merge", options={}))
    return panel.with_transformation(DataTransformerConfig("organize", options=tidy))
