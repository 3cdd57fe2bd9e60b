// Figures, as people read them. One that is unknown is empty.

const known = (format) => (value) => (value == null ? "" : format(value));

export const count = known((value) => Math.round(value).toLocaleString("en"));

export const figure = known((value) => {
  const size = Math.abs(value);
  return size && (size < 1e-4 || size >= 1e6) ? value.toExponential(1) : String(Number(value.toPrecision(3)));
});

export const percent = known((value) => `${figure(100 * value)}%`);

export const bytes = known((value) => {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), 4);
  return `${figure(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});

export const rate = known((value) => `${bytes(value)}/s`);

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.max(Math.round(seconds), 0)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const TITLES = new Map(
  Object.entries({ accuracy: "Accuracy", loss: "Training loss", val_loss: "Held-out loss", macro_f1: "Macro-F1" }),
);
export const scoreTitle = (name) => TITLES.get(name) ?? name;
export const scoreFormat = (name) => (name === "accuracy" ? percent : figure);
