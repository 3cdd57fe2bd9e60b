// The node table and the events.

import { byId, html, show, svg } from "./dom.js";
import { bytes, count, duration, figure, percent, rate, scoreFormat, scoreTitle } from "./words.js";

const FIRST_ROWS = 12;
const NAMED = 3;

export function drawTable(everyone, scoreName, picked, expanded) {
  const rank = (node) => (node.trouble ? (node.trouble.halted ? 0 : 1) : node.live ? 2 : 3);
  const sorted = [...everyone].sort((a, b) => rank(a) - rank(b));
  const nodes = sorted.filter((node, index) => expanded || index < FIRST_ROWS || node.name === picked);
  const columns = [
    [scoreTitle("loss"), (node) => figure(node.loss)],
    [scoreTitle(scoreName), (node) => scoreFormat(scoreName)(node.score)],
    ["Samples/s", (node) => count(node.speed)],
    ["Apart", (node) => percent(node.distance)],
    ["Exchanges", (node) => count(node.exchanges)],
    ["Sends", (node) => rate(node.traffic)],
    ["Board", (node) => (node.live && node.board ? health(node.board) : "")],
  ].filter(([, read]) => everyone.some(read));
  const kind = (title) => (title === "Board" ? "board" : "number");

  const titles = columns.map(([title]) => html("th", { class: kind(title) }, title));
  show(byId("nodes").tHead, html("tr", {}, html("th", {}, "Node"), html("th", {}, "State"), ...titles));
  const rows = nodes.map((node) => {
    const about = [node.address, `${count(node.samples)} samples`, node.board?.model].filter(Boolean).join(", ");
    const dot = svg("svg", { viewBox: "-1 -1 2 2", class: "dot" }, svg("circle", { r: 1, fill: node.colour }));
    const state = node.live && node.trouble ? node.trouble.what.replace(/^(is|has)( a)? /, "") : node.state;
    return html(
      "tr",
      { "data-node": node.name, class: `${node.level} ${node.name === picked ? "picked" : ""}`, tabindex: 0 },
      html("th", { title: about }, dot, html("bdi", {}, node.name)),
      html("td", { class: "state", title: node.trouble?.detail ?? "" }, html("span", { class: "badge" }, state)),
      ...columns.map(([title, read]) => html("td", { class: kind(title), "data-title": title }, read(node))),
    );
  });
  show(byId("nodes").tBodies[0], ...rows);
  byId("more").hidden = everyone.length <= FIRST_ROWS;
  show(byId("more"), expanded ? "Show fewer" : `Show all ${everyone.length}`);
}

function health(board) {
  const readings = [
    board.celsius != null && `${Math.round(board.celsius)} °C`,
    board.watts != null && `${board.watts.toFixed(1)} W`,
    board.gpu_load != null && `GPU ${Math.round(100 * board.gpu_load)}%`,
    board.free_bytes != null && `${bytes(board.free_bytes)} free`,
    board.power_mode,
  ];
  return readings.filter(Boolean).map((text) => text.replaceAll(" ", "\u00a0")).join(" · ");
}

export function drawEvents(events, now) {
  const items = events.map((event) => {
    const names = [...event.nodes].sort();
    const others = names.length - NAMED;
    const who = others > 1 ? `${names.slice(0, NAMED).join(", ")} and ${others} more` : names.join(", ");
    return html(
      "li",
      { class: event.level },
      html("time", {}, `${duration(now - event.at)} ago`),
      html("span", { class: "badge" }, event.what),
      html("bdi", {}, who),
      ...(event.detail ? [html("p", {}, event.detail)] : []),
    );
  });
  show(byId("events"), ...items);
}
