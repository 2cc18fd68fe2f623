// Signs in, switches between the views, and keeps the page current.

import { afterEachAction } from './actions.js';
import { QUICK, get, hasToken, setToken } from './api.js';
import { refreshClients } from './clients.js';
import { listMonths, refreshCustomers, showUsage } from './customers.js';
import { byId, say } from './dom.js';
import { showHealth, showSilence } from './health.js';
import { showLimits } from './limits.js';
import { closeLookup, lookUp, refreshLookup, showGrantableLimits } from './lookup.js';
import { refreshOverview, showLiveOverview } from './overview.js';

/** In milliseconds. */
const POLL_EVERY = 1000;

/** What each view loads while it is shown, beyond the status. */
const VIEWS = { overview: refreshOverview, clients: refreshClients, customers: refreshCustomers, rates: () => {}, backends: () => {} };

const currentView = () => Object.keys(VIEWS).find((name) => `#${name}` === location.hash) ?? 'overview';
const refreshView = (isForced) => VIEWS[currentView()](isForced);

function showView() {
  for (const name of Object.keys(VIEWS)) {
    byId(`view-${name}`).hidden = name !== currentView();
    document.querySelector(`nav [href="#${name}"]`).setAttribute('aria-current', name === currentView() ? 'page' : 'false');
  }
  if (!byId('main').hidden) refreshView();
}

async function poll() {
  try {
    const status = await get('status?probe', QUICK);
    [byId('sign-in').hidden, byId('main').hidden] = [true, false];
    for (const showPart of [showHealth, showLimits, showLiveOverview, showGrantableLimits]) showPart(status);
    refreshView();
    await Promise.race([refreshLookup(), new Promise((resolve) => setTimeout(resolve, QUICK))]);
  } catch (error) {
    if (error.status === 401) {
      [byId('sign-in').hidden, byId('main').hidden] = [false, true];
      say('alert', hasToken() && 'Wrong token.');
    } else {
      showSilence(error.message);
    }
  }
  setTimeout(poll, POLL_EVERY);
}

byId('sign-in').addEventListener('submit', (event) => {
  event.preventDefault();
  setToken(byId('token').value.trim());
});
byId('search').addEventListener('submit', (event) => {
  event.preventDefault();
  lookUp(byId('kind').value, byId('client').value);
});
byId('close').addEventListener('click', closeLookup);
byId('use-filter').addEventListener('input', showUsage);
for (const id of ['history-span', 'by', 'top-span', 'use-by', 'use-month']) byId(id).addEventListener('change', () => refreshView());
addEventListener('hashchange', () => {
  say('notice', '');
  showView();
});
afterEachAction(() => Promise.all([refreshLookup(), refreshView(true)]));
listMonths();
showView();
poll();
