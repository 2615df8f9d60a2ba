
const REFRESH_MS = 2000;
const RATE_PERIODS = 10;
const CAUSES = ["new", "prompt_changed", "evicted", "replica_lost", "routed_away", "pull_failed", "mispredicted"];

const byId = (id) => document.getElementById(id);
const known = (format) => (value) => (value === null || value === undefined ? "–" : format(value));
const percent = known((share) => `${(100 * share).toFixed(0)}%`);
const count = known(new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format);
const share = (part, whole) => (whole > 0 ? part / whole : null);
const total = (values) => values.reduce((sum, value) => sum + value, 0);
const spaced = (name) => name.replaceAll("_", " ");
const duration = known((seconds) => {
  if (seconds < 1) return `${(1000 * seconds).toFixed(0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(0)} min` : `${(seconds / 3600).toFixed(1)} h`;
});

function bar(hue, value) {
  const fill = element("i", hue);
  fill.style.width = `${100 * (value ?? 0)}%`;
  return element("div", "bar", fill);
}

function showTiles({ recent, ...model }, span) {
  const tiles = [
    ["Rolling hit rate", percent(model.rolling_hit_rate), `over ${duration(model.rolling_span_s)}`],
    ["Achievable", percent(recent.achievable_hit_rate), `against ${percent(recent.hit_rate)}, ${span}`],
    ["Time to first token", duration(recent.mean_time_to_first_token_s), `mean, ${span}`],
    ["Prompts", count(recent.requests), `${count(recent.prompt_tokens)} tokens, ${span}`],
    ["Held", count(model.held_requests), "waiting for a replica"],
    ["Prefill saved", duration(model.prefill_saved_s), "since the start"],
  ];
  byId("tiles").replaceChildren(
    ...tiles.map(([name, value, note]) => element("div", "tile", name, element("b", "", value), element("small", "", note))),
  );
}

function showCharts({ history }) {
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
  const rates = [
    line("achievable", "Achievable", ({ tokens, all }) => share(all - tokens("new"), all)),
    line("cumulative", "Cumulative", ({ last }) => share(last.hits, last.queries)),
    line("rolling", "Rolling", ({ last }) => last.rolling_hit_rate),
    line("rate", "Last 20 s", ({ first, last }) => share(last.hits - first.hits, last.queries - first.queries)),
  ];
  const misses = CAUSES.map((name) => line(name, spaced(name), ({ first, last, tokens }) => tokens(name) / (last.time - first.time)));
  drawChart(byId("rates"), { times, marks, series: rates, format: percent });
  drawChart(byId("misses"), { times, marks, series: misses, format: count, isStacked: true });
}

function describeParting({ tenant, field, offset, prompts }) {
  const place = field + (offset === null ? "" : `, near character ${offset}`);
  const subject = prompts === 1 ? "1 prompt parts" : `${count(prompts)} prompts part`;
  return element("p", "soft", `${subject} in ${place}${tenant ? ` (tenant ${tenant})` : ""}`);
}

function showCauses({ recent }) {
  const missed = total(recent.causes.map(({ tokens }) => tokens));
  const rows = recent.causes.map(({ outcome, tokens, meaning, remedy }) => {
    const partings = outcome === "prompt_changed" ? recent.partings.map(describeParting) : [];
    const advice = element("p", "", meaning, " ", element("span", "soft", remedy.replaceAll("`", "")));
    return element("div", "cause",
      element("span", `dot ${outcome}`, spaced(outcome)),
      bar(outcome, tokens / missed),
      element("span", "number", percent(tokens / missed)),
      element("div", "", advice, ...partings));
  });
  byId("causes").replaceChildren(...(rows.length ? rows : [element("p", "soft", "No token has missed.")]));
}

function lowerTiers({ tiers, hits }) {
  const inUse = Object.entries(tiers).filter(([name, tier]) => name !== "device" && (tier.hits || tier.held_tokens));
  return inUse.map(([name, tier]) => `${name} ${percent(hits && tier.hits !== null ? tier.hits / hits : null)}`).join(", ");
}

function showReplicas(replicas) {
  const gauge = (hue, value) => element("div", "gauge", bar(hue, value), element("span", "", percent(value)));
  const columns = [
    ["Replica", "", (each) => each.name],
    ["State", "", (each) => element("span", `dot ${each.state}`, each.state)],
    ["Engine", "", (each) => each.engine ?? "–"],
    ["Rolling hit rate", "", (each) => gauge("rate", each.rolling_hit_rate)],
    ["KV in use", "", (each) => gauge("rolling", each.kv_usage)],
    ...(replicas.some((each) => lowerTiers(each)) ? [["Hits from below", "", (each) => lowerTiers(each) || "–"]] : []),
    ["Running", "number", (each) => count(each.running_requests)],
    ["Waiting", "number", (each) => count(each.waiting_requests)],
    ["Prefill tokens/s", "number", (each) => count(each.prefill_tokens_per_second)],
    ["Index from", "", (each) => each.index_source ?? "–"],
    ["Degraded", "", (each) => each.degraded.map(spaced).join(", ") || (each.index_source ? "no" : "–")],
  ];
  byId("replicas").replaceChildren(
    element("tr", "", ...columns.map(([title, style]) => element("th", style, title))),
    ...replicas.map((each) => element("tr", "", ...columns.map(([, style, read]) => element("td", style, read(each))))),
  );
}

let stats = null;

function show() {
  if (!stats) return;
  const [choice, names] = [byId("model"), stats.models.map(({ model }) => model)];
  for (const name of names.slice(choice.length)) choice.add(new Option(name));
  names.forEach((name, at) => (choice.options[at].text = name));
  choice.length = names.length;
  choice.hidden = !names.length;
  const model = stats.models[choice.selectedIndex];
  const span = `last ${duration(stats.window_s)}`;
  byId("window").textContent = span;
  byId("warnings").replaceChildren(...stats.warnings.map((text) => element("li", "", text)));
  showReplicas(stats.replicas.filter((each) => each.model === null || each.model === model?.model));
  if (model) for (const draw of [showTiles, showCharts, showCauses]) draw(model, span);
}

async function refresh() {
  const state = byId("state");
  try {
    // By its origin and path alone: a URL with a password in it may not be fetched.
    const url = new URL("stats", location.origin + location.pathname);
    const response = await fetch(url, { signal: AbortSignal.timeout(5 * REFRESH_MS) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    stats = await response.json();
    [state.className, state.textContent] = ["dot serving", `Live, policy ${stats.policy}`];
  } catch (error) {
    [state.className, state.textContent] = ["dot unreachable", `The gateway does not answer: ${error.message}`];
  }
  setTimeout(refresh, REFRESH_MS);
  show();
}

byId("model").addEventListener("change", show);
addEventListener("resize", show);
refresh();
