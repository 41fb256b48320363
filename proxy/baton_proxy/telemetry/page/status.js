"use strict";
// All that /status says enters the page as text nodes and attributes, never as markup.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const CHART = { width: 380, height: 130, left: 46, top: 8, bottom: 112, least: 60 };

const byId = (id) => document.getElementById(id);
const wantedId = () => byId("search").value.trim();

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function draw(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function duration(secs) {
  if (secs === null) return "–";
  const [value, unit] = secs > 0 && secs < 0.9995 ? [secs * 1000, "ms"] : [secs, "s"];
  return `${Number(value.toPrecision(3))} ${unit}`;
}

const percent = (share) => `${Math.round(share * 100)}%`;

const outOf = (count, most) => `${count.toLocaleString("en")}${most ? ` of ${most.toLocaleString("en")}` : ""}`;

function figure(label, text, tone = "") {
  const cell = make("td", `number ${tone}`, text);
  cell.dataset.label = label;
  return cell;
}

function bar(className, from, share, title) {
  const node = make("i", className);
  node.style.left = `${from * 100}%`;
  node.style.width = `${share * 100}%`;
  node.title = title;
  return node;
}

function meter(share) {
  return make("div", "track meter", bar("", 0, Math.min(share, 1), percent(share)));
}

function engineRows(engine, showsModel) {
  const [state, tone] = engine.is_draining
    ? ["draining", "warn"]
    : engine.is_healthy ? ["ready", "good"] : ["out", "bad"];
  const load = engine.load + engine.other_load;
  const task = engine.worker_type === "both" && load ? (engine.streams ? ", decoding" : ", prefilling") : "";
  const row = make(
    "tr", "engine",
    make("td", "", engine.url, showsModel ? make("div", "note", engine.models[0] ?? "") : ""),
    make("td", tone, `● ${state}${task}`),
    make("td", "number", outOf(load, engine.slots)),
    make("td", "number", engine.kv_usage === null ? "–" : percent(engine.kv_usage)),
    make("td", "", engine.kv_usage === null ? "" : meter(engine.kv_usage)),
  );
  const unpaired = Object.entries(engine.unpaired).map(([url, why]) => `Not paired with ${url}: ${why}`);
  const notes = [engine.problem, ...unpaired].filter(Boolean).map((text) => {
    const cell = make("td", "why bad", text);
    cell.colSpan = row.cells.length;
    return make("tr", "", cell);
  });
  return [row, ...notes];
}

function showPool(role, status) {
  const section = byId(role), pool = status.pools[role];
  section.hidden = !pool;
  if (!pool) return;
  const engines = status.workers.filter((engine) => engine.worker_type === role);
  const models = Object.entries(status.models).filter(([, model]) => model.pools[role]);
  const hasSeveral = Object.keys(status.models).length > 1;
  const summary = models.map(([name, model]) => {
    const { engines: ready, busy, waiting } = model.pools[role];
    const own = engines.filter((engine) => !hasSeveral || engine.models[0] === name);
    const servers = new Set(own.map((engine) => engine.server)).size;
    return `${hasSeveral ? `${name}: ` : ""}${ready} of ${servers} ready · ${percent(busy)} busy · ` +
      `${waiting.toFixed(1)} waiting · ${model.engines_wanted[role]} wanted`;
  }).join("\n");
  const head = make(
    "tr", "", make("th", "", "Engine"), make("th", "", "State"), make("th", "number", "Requests"),
    make("th", "number", "KV memory"), make("th", "", ""),
  );
  if (!section.querySelector(".scroll")) section.append(make("p", "note"), make("div", "scroll"));
  section.querySelector(".note").textContent = summary;
  const rows = engines.flatMap((engine) => engineRows(engine, hasSeveral));
  // The scrolling box stays, so that it keeps its place.
  section.querySelector(".scroll").replaceChildren(make("table", "", head, ...rows));
  section.classList.toggle("tight", status.bottleneck.pool === role);
}

function teamRow(team) {
  return make(
    "tr", "", make("td", "", team.name),
    figure("priority", team.priority),
    figure("open", outOf(team.running, team.max_running)),
    figure("waiting", outOf(team.waiting)),
    figure("tokens", outOf(team.tokens, team.tokens_per_minute)),
    figure("requests", outOf(team.requests)),
    figure("refused", outOf(team.refused), team.refused ? "warn" : ""),
    figure("in targets", team.within_targets === null ? "–" : percent(team.within_targets)),
  );
}

function replicaRow(replica) {
  const state = [replica.decides ? "decides" : "relays", replica.is_draining && "shutting down"];
  return make(
    "tr", "", make("td", "", replica.is_this_one ? `${replica.name} (this one)` : replica.name),
    make("td", replica.is_draining ? "warn" : "good", `● ${state.filter(Boolean).join(", ")}`),
    make("td", "", replica.release), figure("open", outOf(replica.requests)),
  );
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].find((step) => step * power >= value * 0.999) * power;
}

function showChart(name, status) {
  const { width, height, left, top, bottom, least } = CHART, points = status.latency;
  const span = Math.max(least, points.length ? status.time - points[0].time : 0);
  const most = roundUp(Math.max(0.001, ...points.map((point) => point[name][1] ?? 0)));
  const x = (time) => width - 2 - ((status.time - time) / span) * (width - 2 - left);
  const y = (secs) => bottom - (secs / most) * (bottom - top);
  const svg = draw("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": name });
  for (const secs of [0, most / 2, most]) {
    svg.append(
      draw("line", { x1: left, x2: width, y1: y(secs), y2: y(secs) }),
      draw("text", { x: left - 6, y: y(secs) + 3, "text-anchor": "end" }, secs ? duration(secs) : "0"),
    );
  }
  svg.append(
    draw("text", { x: left, y: height - 3 }, `${Math.round(span)} s ago`),
    draw("text", { x: width, y: height - 3, "text-anchor": "end" }, "now"),
  );
  const legend = make("p", "note legend");
  ["median", "p99"].forEach((series, at) => {
    let path = "", isBroken = true; // a time with no stream leaves a gap
    for (const point of points) {
      const secs = point[name][at];
      if (secs !== null) path += `${isBroken ? "M" : "L"}${x(point.time).toFixed(1)} ${y(secs).toFixed(1)}h0`;
      isBroken = secs === null;
    }
    svg.append(draw("path", { class: series, d: path }));
    legend.append(make("span", "", make("i", series), `${series} ${duration(points.at(-1)?.[name][at] ?? null)}`));
  });
  byId(name).replaceChildren(byId(name).querySelector("h2"), legend, svg);
}

function requestRow(request, longest) {
  const words = [request.outcome === "client_left" ? "client left" : request.status ?? "failed"];
  const isRecomputed = request.kv_crossed === false && ![request.unsplit, "no_answer"].includes(request.kv_reason);
  if (request.refusal) words.push(request.refusal);
  if (request.kv_crossed) words.push("KV crossed");
  else if (request.kv_crossed === null) words.push("KV unproven");
  else if (isRecomputed) words.push(`KV failed: ${request.kv_reason}`);
  if (request.unsplit) words.push(`unsplit: ${request.unsplit === "planned" ? request.why : request.unsplit}`);
  else if (request.why) words.push(`split: ${request.why}`);
  if (request.overlap_secs) words.push(`overlap: ${duration(request.overlap_secs)}`);
  if (request.fetched_tokens) words.push(`fetched: ${request.fetched_tokens} tokens`);
  if (request.moves) words.push("moved");
  if (request.resumed) words.push(`resume: ${request.resumed}`);
  const tone = { ok: isRecomputed ? "warn" : "", server_error: "bad" }[request.outcome] ?? "warn";
  const outcome = make("td", `outcome ${tone}`, words.join(" · "));
  outcome.title = request.legs.map((leg) => `${leg.role} ${leg.engine}: ${leg.problem ?? leg.status ?? "no answer"}`).join("\n");
  const id = make("td", "id", request.request_id);
  id.title = `${request.request_id}\non replica ${request.replica}`;
  const bars = request.phases.map((phase) => bar(
    phase.cut ? `${phase.name} cut` : phase.name, phase.start / longest, phase.secs / longest,
    `${phase.name}: ${duration(phase.secs)}`,
  ));
  return make(
    "tr", "",
    make("td", "", new Date(request.time * 1000).toLocaleTimeString([], { hourCycle: "h23" })),
    id, make("td", "", request.team ?? "–"), make("td", "", request.route), outcome,
    figure("TTFT", duration(request.first_token_secs)),
    figure("all", duration(request.secs)),
    make("td", "wide", make("div", "track legs", ...bars)),
  );
}

function setState(text, tone) {
  byId("state").textContent = text;
  byId("state").className = `pill ${tone}`;
}

function showAdvice({ targets, within_targets: within, advice, models }) {
  const shares = !("both" in within) ? "" : Object.keys(models).length > 1
    ? `In the last minute, ${percent(within.both)} of streams met both of their targets.\n`
    : `In the last minute, ${percent(within.first_token)} of streams began within ` +
      `${duration(targets.first_token_secs)}, and ${percent(within.token_gap)} had no ITL over ` +
      `${duration(targets.token_gap_secs)}. `;
  byId("advice").textContent = shares + advice;
}

function show(status) {
  if (!status.ready) setState("Not ready", "bad");
  else setState(...(status.warnings.length ? ["Degraded", "warn"] : ["Serving", "good"]));
  byId("warnings").replaceChildren(...status.warnings.map((text) => make("li", "", text)));
  byId("teams").hidden = !status.teams.length;
  byId("teams").querySelector("tbody").replaceChildren(...status.teams.map(teamRow));
  byId("replicas").hidden = status.replicas.length < 2;
  byId("replicas").querySelector("tbody").replaceChildren(...status.replicas.map(replicaRow));
  byId("unfound").hidden = !wantedId() || status.requests.length > 0;
  byId("models").textContent = [...new Set(status.workers.flatMap((engine) => engine.models))].join(", ");
  byId("verdict").textContent = status.bottleneck.text;
  byId("verdict").classList.toggle("tight", Boolean(status.bottleneck.pool) || !status.ready);
  byId("problems").replaceChildren(
    ...Object.entries(status.problems).map(([source, problem]) => make("li", "", `${source}: ${problem}`)),
  );
  showAdvice(status);
  for (const pool of document.querySelectorAll(".pool")) showPool(pool.id, status);
  for (const chart of document.querySelectorAll(".chart")) showChart(chart.id, status);
  // Redrawing would take a half-copied id from under the mouse.
  const selection = getSelection();
  if (selection.isCollapsed || !byId("requests").contains(selection.anchorNode)) {
    const longest = Math.max(1e-6, ...status.requests.map((request) => request.secs));
    byId("requests").replaceChildren(...status.requests.map((request) => requestRow(request, longest)));
  }
}

function askForKey(refusal) {
  sessionStorage.removeItem("key");
  setState("Locked", "warn");
  byId("refusal").textContent = refusal;
  byId("login").hidden = false;
  document.querySelector("main").hidden = true;
  byId("key").focus();
}

let nextPoll, polls = 0;

async function poll() {
  const main = document.querySelector("main"), key = sessionStorage.getItem("key"), number = ++polls;
  clearTimeout(nextPoll);
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const query = wantedId() && `?${new URLSearchParams({ request_id: wantedId() })}`;
    const answer = await fetch(`status${query}`, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (answer.status === 401) return askForKey(key ? "That is not this proxy's admin key." : "");
    if (!answer.ok) throw new Error(`status ${answer.status}`);
    const status = await answer.json();
    if (number !== polls) return; // the search has changed meanwhile
    show(status);
    main.hidden = false;
    main.classList.remove("stale");
  } catch (error) {
    setState(`No answer from the proxy (${error.message})`, "bad");
    main.classList.add("stale");
  }
  if (number === polls) nextPoll = setTimeout(poll, POLL_MS);
}

byId("search").addEventListener("input", poll);

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForKey("An admin key is printable ASCII.");
  sessionStorage.setItem("key", key);
  byId("login").hidden = true;
  poll();
});

poll();
