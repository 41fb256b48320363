"use strict";
// All that /status says enters the page as text nodes and attributes, never as markup.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const CHART = { width: 380, height: 130, left: 46, top: 8, bottom: 112, least: 60 };

const STATES = { serving: ["Serving", "good"], degraded: ["Degraded", "warn"], not_ready: ["Not ready", "bad"] };
const PHASES = { queue: "Queue", prefill_leg: "Prefill leg", decode_leg: "Decode leg", relay: "Rest of the stream" };

const byId = (id) => document.getElementById(id);
const wantedId = () => byId("search").value.trim();
const openId = () => new URLSearchParams(location.hash.slice(1)).get("request") ?? "";
const linkTo = (id) => `#${new URLSearchParams({ request: id })}`;

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Keeps each URL in a text on one line if it fits, and its port in any case.
function withUrls(text) {
  return text.split(/(https?:\/\/\S+:\d+(?:@\d+)?)/).map((part, at) => {
    const port = part.lastIndexOf(":");
    return at % 2 ? make("span", "url", part.slice(0, port), make("span", "port", part.slice(port))) : part;
  });
}

// Redrawing would take a half-copied text, or a link that is being clicked, from under the user.
function redraw(node, ...children) {
  const selection = getSelection(), fresh = make("div", "", ...children);
  const isInUse = (!selection.isCollapsed && node.contains(selection.anchorNode)) || node.matches(":active");
  if (!isInUse && fresh.innerHTML !== node.innerHTML) node.replaceChildren(...fresh.childNodes);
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

const percent = (share) => `${Math.floor(share * 100 + 1e-9)}%`;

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
  const row = make(
    "tr", "engine",
    make("td", "", ...withUrls(engine.url), showsModel ? make("div", "note", engine.models[0] ?? "") : ""),
    make("td", tone, `● ${state}`),
    make("td", "doing", engine.is_healthy || load ? engine.doing ?? "" : "–"),
    figure("requests", outOf(load, engine.slots)),
    figure("KV memory", engine.kv_usage === null ? "–" : percent(engine.kv_usage)),
    make("td", "", engine.kv_usage === null ? "" : meter(engine.kv_usage)),
  );
  const unpaired = Object.entries(engine.unpaired).map(([url, why]) => `Not paired with ${url}: ${why}`);
  const notes = [engine.problem, ...unpaired].filter(Boolean).map((text) => {
    const cell = make("td", "why bad", ...withUrls(text));
    cell.colSpan = row.cells.length;
    return make("tr", "note", cell);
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
    "tr", "", make("th", "", "Engine"), make("th", "", "State"), make("th", "", "Now"),
    make("th", "number", "Requests"), make("th", "number", "KV memory"), make("th", "", ""),
  );
  if (!section.querySelector(".scroll")) section.append(make("p", "note"), make("div", "scroll"));
  section.querySelector(".note").textContent = summary;
  const rows = engines.flatMap((engine) => engineRows(engine, hasSeveral));
  // The scrolling box stays, so that it keeps its place.
  section.querySelector(".scroll").replaceChildren(make("table", "stacks", make("thead", "", head), make("tbody", "", ...rows)));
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
  const inForce = [...Object.values(status.models), ...status.streams];
  const targets = [...new Set(inForce.map((each) => each.targets[`${name}_secs`]))].filter(Boolean);
  const most = roundUp(Math.max(0.001, ...targets.map((secs) => 1.2 * secs), ...points.map((point) => point[name][1] ?? 0)));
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
  for (const secs of targets) {
    svg.append(
      draw("line", { class: "target", x1: left, x2: width, y1: y(secs), y2: y(secs) }),
      draw("text", { class: "target", x: left + 4, y: y(secs) - 3 }, `target ${duration(secs)}`),
    );
  }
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

const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
const isOver = (secs, target) => secs !== null && Boolean(target) && secs > target;

// A request's phases, and its longest ITL if that missed the target.
function spans(request) {
  const phases = request.phases.map(({ name, start, secs, cut }) => (
    { label: PHASES[name] ?? name, className: cut ? `${name} cut` : name, start, secs }
  ));
  const stall = { label: "Longest pause", className: "stall", start: request.longest_gap_start, secs: request.longest_gap_secs };
  return isOver(stall.secs, request.token_gap_target_secs) ? [...phases, stall] : phases;
}

const spanBar = (span, whole) => bar(span.className, span.start / whole, span.secs / whole, `${span.label}: ${duration(span.secs)}`);

function requestRow(request, longest) {
  const link = make("a", "", request.request_id);
  link.href = linkTo(request.request_id);
  const timed = (label, secs, target) => figure(label, duration(secs), isOver(secs, target) ? "warn" : "");
  return make(
    "tr", "",
    make("td", "", clock(request.time)), make("td", "id", link),
    make("td", "", request.team ?? "–"), make("td", "", request.route),
    make("td", `outcome ${request.tone ?? ""}`, request.summary ?? request.outcome),
    timed("TTFT", request.first_token_secs, request.first_token_target_secs),
    timed("longest ITL", request.longest_gap_secs, request.token_gap_target_secs),
    figure("all", duration(request.secs)),
    make("td", "wide", make("div", "track legs", ...spans(request).map((span) => spanBar(span, longest)))),
  );
}

function requestView(request) {
  const facts = [clock(request.time), request.route, request.model, request.team && `team ${request.team}`, `replica ${request.replica}`];
  const rows = spans(request).map((span) => make(
    "tr", "", make("td", "", span.label), make("td", "number", duration(span.secs)),
    make("td", "", make("div", "track", spanBar(span, Math.max(1e-6, request.secs)))),
  ));
  return [
    make("p", "note", facts.filter(Boolean).join(" · ")),
    make("ul", "", ...(request.story ?? []).map((text) => make("li", "", ...withUrls(text)))),
    make("table", "", ...rows),
  ];
}

function showRequest(id, found) {
  const section = byId("request"), wasFor = section.hidden ? "" : section.dataset.id;
  section.hidden = !id;
  if (!id) return;
  section.dataset.id = id;
  section.querySelector("h2").textContent = `Request ${id}`;
  byId("permalink").href = linkTo(id);
  const gone = make("p", "", "No replica has this request among its open ones or its last 5,000. The access log has them all.");
  redraw(section.querySelector("div"), ...(found.is_exact_match ? found.requests.flatMap(requestView) : [gone]));
  if (wasFor !== id) section.scrollIntoView({ block: "nearest" });
}

function setState(text, tone) {
  byId("state").textContent = text;
  byId("state").className = `pill ${tone}`;
}

function show(status) {
  setState(...STATES[status.state]);
  byId("verdict").className = `card ${status.state}`;
  redraw(byId("verdict"), ...withUrls(status.headline));
  const notes = status.warnings.filter((text) => !status.causes.includes(text));
  redraw(
    byId("warnings"),
    ...status.causes.slice(1).map((text) => make("li", "warn", ...withUrls(text))),
    ...notes.map((text) => make("li", "", ...withUrls(text))),
  );
  const load = status.causes.length ? [status.bottleneck.text] : [];
  redraw(byId("advice"), [...status.streams.map((each) => each.text), ...load, status.advice].join("\n"));
  byId("teams").hidden = !status.teams.length;
  byId("teams").querySelector("tbody").replaceChildren(...status.teams.map(teamRow));
  byId("replicas").hidden = status.replicas.length < 2;
  byId("replicas").querySelector("tbody").replaceChildren(...status.replicas.map(replicaRow));
  byId("unfound").hidden = !wantedId() || status.is_exact_match;
  byId("unfound").textContent = status.requests.length
    ? "No request has just that id. These ids contain it."
    : "No replica has that id among its open requests or its last 5,000.";
  byId("models").textContent = [...new Set(status.workers.flatMap((engine) => engine.models))].join(", ");
  for (const pool of document.querySelectorAll(".pool")) showPool(pool.id, status);
  for (const chart of document.querySelectorAll(".chart")) showChart(chart.id, status);
  for (const list of ["running", "requests"]) {
    const longest = Math.max(1e-6, ...status[list].map((request) => request.secs));
    redraw(byId(list), ...status[list].map((request) => requestRow(request, longest)));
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
    const headers = key ? { authorization: `Bearer ${key}` } : {}, id = openId();
    const ask = (wanted) => fetch(
      wanted ? `status?${new URLSearchParams({ request_id: wanted })}` : "status",
      { headers, signal: AbortSignal.timeout(TIMEOUT_MS) },
    );
    const answers = await Promise.all([wantedId(), ...(id ? [id] : [])].map(ask));
    if (answers[0].status === 401) return askForKey(key ? "That is not this proxy's admin key." : "");
    for (const answer of answers) if (!answer.ok) throw new Error(`status ${answer.status}`);
    const [status, found] = await Promise.all(answers.map((answer) => answer.json()));
    if (number !== polls) return; // the search has changed meanwhile
    main.hidden = false;
    show(status);
    showRequest(id, found);
    main.classList.remove("stale");
  } catch (error) {
    setState(`No answer from the proxy (${error.message})`, "bad");
    main.classList.add("stale");
  }
  if (number === polls) nextPoll = setTimeout(poll, POLL_MS);
}

byId("search").addEventListener("input", poll);
addEventListener("hashchange", poll);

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
