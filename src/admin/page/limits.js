// A card for each limit, with its last minute as a chart.

import { element, keyed, show, whole } from './dom.js';

const POINTS = 60;

/** For each limit: its totals at the last poll, and the rates since. */
const series = new Map();

function svgElement(tag, attributes) {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function chart(points, peak) {
  const scale = 100 / Math.max(1, peak);
  const bars = (kind, base) => svgElement('path', {
    class: kind,
    d: points.map((point, index) => `M${POINTS - points.length + index} ${100 - base(point) * scale}h.8v${-point[kind] * scale}h-.8z`).join(''),
  });
  const svg = svgElement('svg', { viewBox: `0 0 ${POINTS} 100`, preserveAspectRatio: 'none', 'aria-hidden': 'true' });
  svg.append(bars('allowed', () => 0), bars('refused', (point) => point.allowed));
  return svg;
}

function card(limit) {
  const now = performance.now();
  const last = series.get(limit.name);
  const rate = (kind) => Math.max(0, limit[kind] - last[kind]) * 1000 / (now - last.at);
  const points = last ? [...last.points, { allowed: rate('allowed'), refused: rate('refused') }].slice(-POINTS) : [];
  series.set(limit.name, { ...limit, at: now, points });

  const peak = Math.max(0, ...points.map((point) => point.allowed + point.refused));
  const traits = [limit.numbers, limit.key, limit.fair && `fair by ${limit.fair}`, limit.shadow && 'shadow'];
  const refused = `${whole(limit.refused)} ${limit.shadow ? 'would be refused' : 'refused'}`;
  return keyed(limit.name, element('article', 'card',
    element('h3', '', limit.name),
    element('p', 'muted', element('span', '', traits.filter(Boolean).join(' · ')), element('span', '', `peak ${whole(peak)}/s`)),
    chart(points, peak),
    element('p', '', element('span', '', `${whole(limit.allowed)} allowed`), element('span', limit.refused ? 'bad' : 'muted', refused))));
}

export function showLimits({ limits, logins }) {
  // A login has seven budgets, so they are shown only once they have refused.
  const isQuietBudget = (limit) => limit.refused === 0 && logins.some((login) => limit.name.startsWith(`${login.route}.per_`));
  show('limits', ...limits.filter((limit) => !isQuietBudget(limit)).map(card));
}
