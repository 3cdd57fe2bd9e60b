// The top of the page: the verdict, the devices to blame, progress and the main figures.

import { byId, html, show } from "./dom.js";
import { count, duration, figure, percent, rate, scoreFormat, scoreTitle } from "./words.js";

const MAX_TROUBLES = 5;

export function drawSummary(fleet) {
  const { verdict, troubles, progress, secondsLeft } = fleet;
  document.title = `${verdict.title} · ${fleet.fleet}`;
  show(byId("fleet"), fleet.servedBy ? `${fleet.fleet}, as ${fleet.servedBy} sees it` : fleet.fleet);
  byId("verdict").className = `card ${verdict.level}`;
  show(byId("title"), verdict.title);
  show(byId("detail"), verdict.detail);

  const items = troubles.slice(0, MAX_TROUBLES).map((trouble) =>
    html(
      "li",
      { class: trouble.halted ? "bad" : "warn", "data-node": trouble.node },
      html("b", {}, html("bdi", {}, trouble.node), ` ${trouble.what}. `),
      trouble.detail,
    ),
  );
  const others = troubles.length - MAX_TROUBLES;
  show(byId("troubles"), ...items, ...(others > 0 ? [html("li", {}, `And ${others} more, in the table.`)] : []));

  byId("budget").hidden = progress == null;
  byId("bar").value = progress ?? 0;
  const left = secondsLeft ? `, about ${duration(secondsLeft)} left` : "";
  show(byId("progress"), `${Math.floor(100 * progress)}%${left}`);

  const tiles = figures(fleet).filter(([, value]) => value);
  show(byId("figures"), ...tiles.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));
}

function figures({ nodes, scoreName }) {
  const live = nodes.filter((node) => node.live);
  const alike = nodes.filter((node) => node.counted);
  const counted = alike.some((node) => node.live) ? alike.filter((node) => node.live) : alike;
  const known = (key) => counted.map((node) => node[key]).filter((value) => value != null);
  const sum = (key) => (known(key).length ? known(key).reduce((a, b) => a + b) : null);
  const median = (key) => {
    const values = known(key).sort((a, b) => a - b);
    return values.length ? (values[(values.length - 1) >> 1] + values[values.length >> 1]) / 2 : null;
  };
  return [
    ["Nodes up", nodes.length ? `${live.length} of ${nodes.length}` : ""],
    [scoreTitle(scoreName), scoreFormat(scoreName)(median("score"))],
    [scoreTitle("loss"), figure(median("loss"))],
    ["Models apart", percent(median("distance"))],
    ["Samples/s", count(sum("speed"))],
    ["Traffic", rate(sum("traffic"))],
  ];
}
