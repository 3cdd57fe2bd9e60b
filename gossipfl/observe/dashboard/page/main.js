// Asks for the fleet every second, and hands it to the parts that draw.

import { drawCharts } from "./charts.js";
import { paint } from "./colours.js";
import { byId, show } from "./dom.js";
import { drawGraph } from "./graph.js";
import { drawEvents, drawTable } from "./lists.js";
import { drawSummary } from "./summary.js";
import { drawVersions } from "./versions.js";
import { duration } from "./words.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 8000;
const byName = new Intl.Collator("en", { numeric: true }).compare;
const main = document.querySelector("main");

let fleet, curves, picked, heardAt;
let versions = [];
const opened = new Set();
let expanded = false;
let token = sessionStorage.getItem("token") ?? "";

class Refusal extends Error {}
class NoToken extends Refusal {}

async function ask(path, signal) {
  const response = await fetch(path, { signal, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  if (!response.ok) throw new (response.status === 401 ? NoToken : Refusal)(await response.text());
  return response;
}

async function refresh() {
  const limit = new AbortController();
  const timer = setTimeout(() => limit.abort(), TIMEOUT_MS);
  try {
    const latest = await (await ask("api/fleet", limit.signal)).json();
    const stale = !byId("offline").hidden; // another process may answer now
    if (latest.curvesVersion !== fleet?.curvesVersion || stale) {
      const { ages, medians, nodes } = await (await ask("api/curves", limit.signal)).json();
      const now = Date.now() / 1000; // a board's own clock may say 1970
      curves = { times: ages.map((age) => now - age), medians, nodes: new Map(Object.entries(nodes)) };
    }
    if (latest.versionsVersion !== fleet?.versionsVersion || stale) {
      ({ versions } = await (await ask("api/versions", limit.signal)).json());
    }
    [fleet, heardAt] = [latest, performance.now()];
  } catch (error) {
    return fail(error);
  } finally {
    clearTimeout(timer);
  }
  byId("offline").hidden = byId("login").hidden = true;
  main.hidden = false;
  main.classList.remove("stale");
  byId("download").hidden = !fleet.hasModel;
  draw();
}

function fail(error) {
  const locked = error instanceof NoToken;
  byId("login").hidden = !locked;
  byId("wrong").hidden = !token;
  byId("offline").hidden = locked;
  byId("download").hidden = true;
  main.hidden ||= locked;
  if (fleet?.ended && !locked) {
    drawVersions(versions.map((version) => ({ ...version, stored: false })), opened);
    return show(byId("offline"), `${fleet.servedBy} has exited. Its model is in its state folder.`);
  }
  main.classList.add("stale");
  document.title = "gossipfl";
  const age = heardAt ? ` This is the fleet as of ${duration((performance.now() - heardAt) / 1000)} ago.` : "";
  const silent = `The dashboard does not answer: its process has ended, or the network is down.${age}`;
  show(byId("offline"), error instanceof Refusal ? error.message : silent);
}

function draw() {
  const troubles = new Map(fleet.troubles.map((trouble) => [trouble.node, trouble]));
  const nodes = fleet.nodes.sort((a, b) => byName(a.name, b.name));
  for (const node of nodes) {
    node.trouble = troubles.get(node.name);
    const calm = { training: "good", finishing: "good", finished: "done" }[node.state] ?? "idle";
    node.level = node.trouble ? (node.trouble.halted ? "bad" : "warn") : calm;
  }
  if (!nodes.some((node) => node.name === picked)) picked = undefined;
  paint(nodes, picked);
  main.classList.toggle("deserted", !nodes.length);
  main.classList.toggle("stored", curves.times.length > 0);
  drawSummary(fleet);
  drawGraph(nodes, fleet.links, picked);
  drawTable(nodes, fleet.scoreName, picked, expanded);
  drawVersions(versions, opened);
  drawEvents(fleet.events, fleet.now);
  drawCharts(curves, nodes, fleet.scoreName, picked);
}

function useToken(text) {
  token = text.trim().replace(/[^!-~]/g, "?"); // fetch() would throw at any other character
  sessionStorage.setItem("token", token);
}

function takeTokenFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    useToken(given);
    history.replaceState(null, "", location.pathname);
  }
}

function pick(event) {
  const name = event.target.closest("[data-node]")?.dataset.node;
  if (name === undefined || !getSelection().isCollapsed) return;
  picked = name === picked ? undefined : name;
  draw();
}

async function download(button, path, name) {
  button.disabled = byId("refused").hidden = true;
  try {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await (await ask(path)).blob());
    link.download = name;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  } catch (error) {
    byId("refused").hidden = false;
    show(byId("refused"), `The model was not downloaded. ${error instanceof Refusal ? error.message : ""}`);
  } finally {
    button.disabled = false;
  }
}

async function poll() {
  try {
    if (!document.hidden || !fleet) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

main.addEventListener("click", pick);
main.addEventListener("keydown", (event) => event.key === "Enter" && pick(event));
byId("download").addEventListener("click", ({ target }) => download(target, "model.safetensors", "model.safetensors"));
byId("versions").addEventListener("click", ({ target }) => {
  const { open, save, number } = target.dataset;
  if (save) download(target, `versions/${save}.safetensors`, `version-${number}.safetensors`);
  if (open && !opened.delete(open)) opened.add(open);
  if (open) drawVersions(versions, opened);
});
byId("more").addEventListener("click", () => {
  expanded = !expanded;
  draw();
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(byId("token").value);
  refresh();
});
addEventListener("hashchange", takeTokenFromAddress);
takeTokenFromAddress();
poll();
