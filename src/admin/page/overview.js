// What has happened: the traffic, floods, classes of visitors and events.

import { get, refresher } from './api.js';
import { barChart } from './chart.js';
import { showFloodClients } from './clients.js';
import { bad, button, byId, element, inWords, keyed, moment, say, show, span, table, tableNode, whole } from './dom.js';
import { clientLink } from './lookup.js';

const FLOODS_SHOWN = 3;
const EVENTS_SHOWN = 100;
const CLASSES = ['known', 'returning', 'crawler', 'new', 'stranger'];
const BAD_EVENTS = ['flood_began', 'quota_spent', 'server_down', 'certificate_failing', 'reload_failed'];

/** The flood that is going on, and the `flood_ended` events of the chosen span, newest first. */
let [currentFlood, endedFloods] = [null, []];
let floodsShown = FLOODS_SHOWN;

/** Rounded down, so that 100% means all. */
const served = ({ requests, refused }) => `${Math.floor(((requests - refused) * 1000) / requests) / 10}%`;
const inClassOrder = (classes) => CLASSES.flatMap((name) => classes.filter((one) => one.name === name));
const figure = (value, label, className = '') => element('div', '', element('dt', 'muted', label), element('dd', className, value));
const countRow = ({ name, requests, refused }) => [name, name, requests, refused];

function showTraffic({ since, until, step_seconds: step, points, requests, refused, peak_per_second: peak, routes, classes }) {
  const bars = points.map((point) => ({
    allowed: point.requests - point.refused,
    refused: point.refused,
    title: `${moment(point.time)}: ${whole(point.requests)} requests, ${whole(point.refused)} refused`,
  }));
  const highest = Math.max(0, ...points.map((point) => point.requests));
  const scale = highest > 0 ? `Each bar is ${span(step * 1000)}. The highest has ${whole(highest)} requests.` : 'No request was recorded in this time.';
  show('traffic',
    element('dl', 'figures', figure(whole(requests), 'Requests'), figure(whole(refused), 'Refused', refused ? 'bad' : ''), figure(`${whole(peak)}/s`, 'Peak')),
    barChart(bars, bars.length, highest),
    element('p', 'axis muted', element('span', '', moment(since)), element('span', '', scale), element('span', '', moment(until))));
  table('routes', ['Route', 'Requests', 'Refused'], routes.map(countRow), 'No request was recorded in this time.');
  table('classes', ['Class', 'Requests', 'Served'], inClassOrder(classes).map((one) => [one.name, one.name, one.requests, served(one)]),
    'No request was recorded with a class. Visitors get classes under fair: visitor.');
}

function floodCard(flood) {
  const when = flood.ended ? `${moment(flood.began)}, for ${span(flood.seconds * 1000)}` : `since ${moment(flood.began)}`;
  const regulars = inClassOrder(flood.classes).filter(({ name }) => name === 'known' || name === 'returning');
  // The busiest key or user may be a customer who had nothing to do with it.
  const tookPart = ({ requests, refused }) => refused > 0 || requests * 10 >= flood.requests;
  const heaviest = ['ip', 'network', 'api_key', 'user', 'asn'].flatMap((kind) =>
    (flood.clients[kind] ?? []).filter(tookPart).slice(0, kind === 'ip' ? 3 : 1).map(({ name, requests, refused }) =>
      [`${kind} ${name}`, clientLink(kind, name), inWords(kind), requests, refused]));
  const { challenged, solved = 0 } = flood.outcomes;
  return keyed(flood.began, element('article', 'card flood',
    element('div', 'heading',
      element('h2', '', bad(flood.ended ? 'Flood' : 'A flood is going on'), ` ${when}`),
      button('All clients of that time', 'link', () => showFloodClients(flood))),
    element('dl', 'figures',
      figure(whole(flood.requests), 'Requests'), figure(whole(flood.refused), 'Refused', 'bad'), figure(`${whole(flood.peak_per_second)}/s`, 'Peak'),
      ...regulars.map((one) => figure(served(one), `${one.name === 'known' ? 'Known' : 'Returning'} visitors served`)),
      ...(challenged ? [figure(`${whole(solved)} of ${whole(challenged)}`, 'Challenges solved')] : [])),
    element('div', 'columns',
      element('div', 'list', tableNode(['Route', 'Requests', 'Refused'], flood.routes.map(countRow), '')),
      element('div', 'list', tableNode(['Heaviest clients', 'Kind', 'Requests', 'Refused'], heaviest, 'No client stood out.')))));
}

function showFloods() {
  const floods = [currentFlood, ...endedFloods.filter(({ began }) => began !== currentFlood?.began)].filter(Boolean);
  const showAll = () => {
    floodsShown = Infinity;
    showFloods();
  };
  const more = floods.length > floodsShown ? [element('p', '', button(`Show all ${floods.length} floods`, 'link', showAll))] : [];
  show('floods', ...floods.slice(0, floodsShown).map(floodCard), ...more);
  byId('floods').hidden = floods.length === 0;
}

/** An event's text marks names with backticks. */
const withCode = (text) => element('span', '', ...text.split('`').map((part, index) => element(index % 2 ? 'code' : 'span', '', part)));

function showEvents({ events, has_older: hasOlder }) {
  const row = ({ id, type, time, text }) => [id, element('time', '', moment(time)), element('span', BAD_EVENTS.includes(type) ? 'bad unbroken' : 'unbroken', inWords(type)), withCode(text)];
  table('events', ['Time', 'Type', ''], events.reverse().map(row), 'Nothing has happened in this time.');
  show('events-note', hasOlder ? `These are the newest ${EVENTS_SHOWN}. The command weir events lists them all.` : '');
}

export const refreshOverview = refresher({
  every: (since) => (since === '7d' ? 60_000 : 5000),
  choose: () => byId('history-span').value,
  load: (since) => Promise.all([
    get(`history?since=${since}`), get(`events?since=${since}&type=flood_ended`), get(`events?since=${since}&most=${EVENTS_SHOWN}`)]),
  render([traffic, floods, events]) {
    showTraffic(traffic);
    endedFloods = floods.events.reverse();
    showFloods();
    showEvents(events);
  },
  fail(message) {
    for (const id of ['traffic', 'routes', 'classes', 'events']) show(id, element('p', 'muted', message));
  },
});

export function showLiveOverview({ flood, challenges }) {
  const hasEnded = currentFlood && !flood;
  currentFlood = flood;
  if (hasEnded) refreshOverview(true);
  else showFloods();
  say('challenges', challenges && `Challenges since the start: ${whole(challenges.issued)} issued, ${whole(challenges.solved)} solved, `
    + `${whole(challenges.waited)} passed by waiting, ${whole(challenges.failed)} failed.`);
}
