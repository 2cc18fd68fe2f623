// A card for each limit, with its last minute as a chart.

import { barChart } from './chart.js';
import { element, keyed, show, whole } from './dom.js';

const POINTS = 60;

/** For each limit: its totals at the last poll, and the rates since. */
const series = new Map();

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
    barChart(points, POINTS, peak),
    element('p', '', element('span', '', `${whole(limit.allowed)} allowed`), element('span', limit.refused ? 'bad' : 'muted', refused))));
}

export function showLimits({ limits, logins }) {
  // A login has seven budgets, so they are shown only once they have refused.
  const isQuietBudget = (limit) => limit.refused === 0 && logins.some((login) => limit.name.startsWith(`${login.route}.per_`));
  const cards = limits.filter((limit) => !isQuietBudget(limit)).map(card);
  show('limits', ...(limits.length > 0 ? cards : [element('p', 'muted', 'The config has no limits.')]));
}
