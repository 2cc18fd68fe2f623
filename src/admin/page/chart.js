// Bar charts, with the refused requests stacked on the others.

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** `points` have `allowed` and `refused`, and may have a `title`. They fill the last of `slots` places. */
export function barChart(points, slots, peak) {
  const scale = 100 / Math.max(1, peak);
  const left = (index) => slots - points.length + index;
  // A little traffic beside a flood must not look like none.
  const height = (count) => (count > 0 ? Math.max(1, count * scale) : 0);
  const bars = (kind, base) => svgElement('path', {
    class: kind,
    d: points.map((point, index) => (point[kind] > 0 ? `M${left(index)} ${100 - base(point)}h.8v${-height(point[kind])}h-.8z` : '')).join(''),
  });
  const tips = points.flatMap(({ title }, index) =>
    (title ? [svgElement('rect', { x: left(index), y: 0, width: 1, height: 100 }, svgElement('title', {}, title))] : []));
  return svgElement('svg', { class: 'chart', viewBox: `0 0 ${slots} 100`, preserveAspectRatio: 'none', 'aria-hidden': 'true' },
    ...tips, bars('allowed', () => 0), bars('refused', (point) => height(point.allowed)));
}
