// A chart for each metric, with a line for each node. The node table is their legend.

import { crowded, themed } from "./colours.js";
import { byId, html, show } from "./dom.js";
import { figure, percent, rate, scoreFormat, scoreTitle } from "./words.js";

const OTHER = "metric:";
const HEIGHT = 170;
const UNREPORTED = "No node has reported this yet. A loop that uses join() does so with node.record().";

class Chart {
  constructor(key, whenEmpty) {
    this.key = key;
    this.heading = html("h2", {});
    this.reading = html("span", { class: "reading" });
    this.holder = html("div", { class: "plot" });
    this.empty = html("p", { class: "empty" }, whenEmpty);
    const parts = [this.heading, this.reading, this.holder, this.empty];
    this.card = html("section", { class: "card chart", id: `chart-${key}` }, ...parts);
    byId("charts").append(this.card);
    new ResizeObserver(() => this.plot?.setSize(this.size())).observe(this.holder);
  }

  size() {
    return { width: this.holder.clientWidth, height: HEIGHT };
  }

  draw(title, format, curves, nodes, picked) {
    const lines = this.lines(curves, nodes, picked);
    const data = [curves.times, ...lines.map((line) => line.values)];
    const look = JSON.stringify([title, themed("text"), lines.map((line) => line.series)]);
    show(this.heading, title);
    this.empty.hidden = lines.length > 0;
    this.holder.hidden = !lines.length;
    if (look === this.look) return this.plot?.setData(data);
    this.look = look;
    this.plot?.destroy();
    this.plot = lines.length ? new uPlot(this.options(format, lines), data, this.holder) : null;
  }

  lines(curves, nodes, picked) {
    const many = crowded(nodes);
    const lines = nodes
      .filter((node) => curves.nodes.get(node.name)?.[this.key])
      .map((node) => {
        const marked = node.name === picked || (many && Boolean(node.trouble));
        const alpha = marked ? 1 : many ? 0.55 : picked ? 0.25 : 1;
        const series = { label: node.name, stroke: node.colour, width: many && !marked ? 1 : 1.75, alpha };
        return { marked, series, values: curves.nodes.get(node.name)[this.key] };
      });
    const median = curves.medians[this.key];
    if (median && (many || !lines.length)) {
      lines.push({ marked: false, series: { label: "median", stroke: themed("text"), width: 2 }, values: median });
    }
    return lines.sort((a, b) => a.marked - b.marked);
  }

  options(format, lines) {
    const axis = { stroke: themed("faint"), font: "11px system-ui, sans-serif", ticks: { show: false } };
    const read = (plot) => {
      const at = plot.cursor.idx;
      const near = lines.findIndex((_, index) => plot.series[index + 1]._focus);
      const value = at == null || near < 0 ? null : plot.data[near + 1][at];
      show(this.reading, value == null ? "" : `${lines[near].series.label}: ${format(value)}`);
    };
    const clock = (plot, times) => {
      const form = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
      if (times[1] - times[0] < 60 || times.length < 2) form.second = "2-digit";
      return times.map((time) => new Date(1000 * time).toLocaleTimeString("en", form));
    };
    return {
      ...this.size(),
      padding: [8, 26, 0, 0],
      legend: { show: false },
      focus: { alpha: 1 },
      cursor: { y: false, drag: { x: false, y: false }, focus: { prox: 30 }, points: { one: true } },
      scales: {
        x: { range: (plot, first, last) => [first, Math.max(last, first + 10)] },
        y: { range: (plot, low, high) => [Math.min(low, 0), high > 0 ? 1.05 * high : low < 0 ? 0 : 1] },
      },
      axes: [
        { ...axis, size: 26, space: 85, grid: { show: false }, values: clock },
        {
          ...axis,
          size: 66,
          space: 32,
          grid: { stroke: themed("line"), width: 1 },
          values: (plot, values) => values.map(format),
        },
      ],
      series: [{}, ...lines.map((line) => ({ ...line.series, points: { show: false } }))],
      hooks: { setCursor: [read], setSeries: [read] },
    };
  }
}

const loss = new Chart("loss", UNREPORTED);
const score = new Chart("score", UNREPORTED);
const distance = new Chart("distance", "No two nodes have exchanged yet.");
const traffic = new Chart("traffic", "Nothing has been measured yet.");

const others = new Map();

export function drawCharts(curves, nodes, scoreName, picked) {
  loss.draw(scoreTitle("loss"), figure, curves, nodes, picked);
  score.draw(scoreTitle(scoreName), scoreFormat(scoreName), curves, nodes, picked);
  distance.draw("How far apart the models are", percent, curves, nodes, picked);
  traffic.draw("Traffic sent", rate, curves, nodes, picked);
  for (const key of Object.keys(curves.medians)) {
    if (key.startsWith(OTHER) && !others.has(key)) {
      others.set(key, new Chart(key, ""));
      distance.card.before(others.get(key).card);
    }
  }
  for (const [key, chart] of others) {
    chart.card.hidden = !(key in curves.medians);
    chart.draw(scoreTitle(key.slice(OTHER.length)), figure, curves, nodes, picked);
  }
}
