// One model's hit rates, and why its tokens missed.

const RATE_PERIODS = 10;
const CAUSES = ["new", "prompt_changed", "evicted", "replica_lost", "routed_away", "pull_failed", "mispredicted"];

function showTiles({ recent, ...model }, span) {
  const noStream = recent.requests ? "Only interactive streams show it, and there has been none" : `No prompt, ${span}`;
  const firstToken = recent.mean_time_to_first_token_s;
  const batch = model.held_batch_requests ? `, ${count(model.held_batch_requests)} of them batch` : "";
  const saved = `${count(model.cached_tokens)} cached tokens, since the start`;
  const tiles = [
    ["Rolling hit rate", percent(model.rolling_hit_rate), `over ${duration(model.rolling_span_s)}`],
    ["Achievable", percent(recent.achievable_hit_rate), `against ${percent(recent.hit_rate)}, ${span}`],
    ["Time to first token", duration(firstToken), firstToken === null ? noStream : `mean of streams, ${span}`],
    ["Prompts", count(recent.requests), `${count(recent.prompt_tokens)} tokens, ${span}`],
    ["Held", count(model.held_requests), `waiting for a replica${batch}`],
    ["Prefill saved", duration(model.prefill_saved_s), model.speed ? `${saved}, at the present speed` : `${saved}. Streams will show what they are worth`],
  ];
  patch(byId("tiles"), tiles.map(([name, value, note]) =>
    element("div", "tile", name, element("b", "", value), element("small", "", note))));
}

function showCharts({ history }, periodSeconds) {
  // Each point covers the periods after `first`, up to `last`.
  const spans = history.slice(1).map((last, index) => {
    const [first, ...periods] = history.slice(Math.max(0, index + 1 - RATE_PERIODS), index + 2);
    const tokens = (name) => total(periods.map(({ outcomes }) => outcomes[name] ?? 0));
    const all = total(periods.flatMap(({ outcomes }) => Object.values(outcomes)));
    return { first, last, tokens, all };
  });
  const times = spans.map(({ last }) => last.time);
  const marks = times.filter((_, at) => history[at + 1].cache_losses > history[at].cache_losses);
  const line = (name, label, read) => ({ name, label, values: spans.map(read) });
  const lately = `last ${age(RATE_PERIODS * periodSeconds)}`;
  const rates = [
    line("achievable", `Achievable, ${lately}`, ({ tokens, all }) => share(all - tokens("new"), all)),
    line("cumulative", "Cumulative", ({ last }) => share(last.hits, last.queries)),
    line("rolling", "Rolling", ({ last }) => last.rolling_hit_rate),
    line("rate", `Hits, ${lately}`, ({ first, last }) => share(last.hits - first.hits, last.queries - first.queries)),
  ];
  const misses = CAUSES.map((name) => line(name, spaced(name), ({ first, last, tokens }) => tokens(name) / (last.time - first.time)));
  drawChart(byId("rates"), { times, marks, series: rates, format: percent });
  drawChart(byId("misses"), { times, marks, series: misses, format: count, isStacked: true });
}

function describeParting({ tenant, prompts, ...place }) {
  const subject = prompts === 1 ? "1 prompt parts" : `${count(prompts)} prompts part`;
  return element("p", "soft", `${subject} in ${placeOf(place)}${tenant ? ` (tenant ${tenant})` : ""}`);
}

function showCauses({ recent }) {
  const missed = total(recent.causes.map(({ tokens }) => tokens));
  const rows = recent.causes.map(({ outcome, tokens, meaning, remedy }) => {
    const partings = outcome === "prompt_changed" ? recent.partings.map(describeParting) : [];
    const remedies = [remedy && `Remedy: ${remedy}`, (outcome === "evicted" && recent.host_tier_advice) || ""].join(" ").replaceAll("`", "");
    return element("div", { class: "cause", "data-key": outcome },
      dot(outcome, spaced(outcome)),
      bar(outcome, tokens / missed),
      element("span", "number", percent(tokens / missed)),
      element("div", "", element("p", "", meaning, " ", soft(remedies)), ...partings));
  });
  patch(byId("causes"), rows.length ? rows : [element("p", "soft", "No token has missed.")]);
}
