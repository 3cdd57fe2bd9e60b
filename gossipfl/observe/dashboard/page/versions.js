// The versions, the latest first: the fleet's scores, and on request each device's and each class's.
import { byId, html, show } from "./dom.js";
import { count, figure, scoreFormat, scoreTitle } from "./words.js";

const MAX_COLUMNS = 3;
const ORDER = ["accuracy", "mAP50", "mae", "macro_f1", "mAP50-95", "rmse", "val_loss"];

export function drawVersions(versions, opened) {
  byId("versions").hidden = !versions.length;
  const rank = (name) => (ORDER.includes(name) ? ORDER.indexOf(name) : ORDER.length);
  const names = [...new Set(versions.flatMap((version) => Object.keys(version.metrics)))]
    .sort((a, b) => rank(a) - rank(b))
    .slice(0, MAX_COLUMNS);
  const best = Math.max(...versions.map((version) => Math.abs(version.metrics[names[0]] ?? 0)));
  const items = [...versions].reverse().map((version) => {
    const [level, state] = standing(version);
    const scores = names.filter((name) => name in version.metrics);
    const open = opened.has(version.sha256);
    return html(
      "li",
      { class: level },
      html(
        "div",
        { class: "line" },
        html("b", { title: version.sha256 }, `Version ${version.version}`),
        state && html("span", { class: "badge" }, state),
        names[0] in version.metrics ? html("progress", { max: best || 1, value: Math.abs(version.metrics[names[0]]) }) : "",
        html("span", { class: "scores" }, scores.map((name) => score(name, version.metrics)).join(" · ")),
        scores.length ? html("button", { "data-open": version.sha256, "aria-expanded": open }, "Details") : "",
        version.stored ? html("button", { "data-save": version.sha256, "data-number": version.version }, "Download") : "",
      ),
      version.reason ? html("p", {}, version.reason) : "",
      open ? details(version, names) : "",
    );
  });
  show(byId("version-list"), ...items);
}

const score = (name, metrics) => `${scoreTitle(name)} ${scoreFormat(name)(metrics[name])}`;

function standing(version) {
  if (version.current) return ["done", "current"];
  if (version.held_back) return ["warn", "held back"];
  return ["idle", version.kept ? "kept" : ""];
}

function details(version, names) {
  const byDevice = names.map((name) => [scoreTitle(name), (metrics) => scoreFormat(name)(metrics[name])]);
  const byClass = [
    ["Precision", (metrics) => figure(metrics.precision)],
    ["Recall", (metrics) => figure(metrics.recall)],
    ["F1", (metrics) => figure(metrics.f1)],
    ["Samples", (metrics) => count(metrics.samples)],
  ];
  return html(
    "div",
    { class: "details" },
    table("Device", version.metrics_by_node, byDevice),
    table("Class", version.metrics_by_class, byClass),
  );
}

function table(title, scores, columns) {
  const rows = Object.entries(scores).map(([name, metrics]) =>
    html("tr", {}, html("th", {}, html("bdi", {}, name)), ...columns.map(([, read]) => html("td", {}, read(metrics)))),
  );
  const head = html("tr", {}, html("th", {}, title), ...columns.map(([name]) => html("td", {}, name)));
  return rows.length ? html("table", {}, html("thead", {}, head), html("tbody", {}, ...rows)) : "";
}
