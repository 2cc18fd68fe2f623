// Signs in, and keeps the page current.

import { api, hasToken, setToken } from './api.js';
import { lookUp, showClients, showUsage } from './clients.js';
import { byId, say } from './dom.js';
import { showHealth, showSilence } from './health.js';
import { showLimits } from './limits.js';

/** In milliseconds. Usage is read from the disk or from Redis, so it is asked for less often. */
const POLL_EVERY = 1000;
const USAGE_EVERY = 15_000;

let usageDue = 0;

async function poll() {
  try {
    const status = await api('status?probe');
    [byId('sign-in').hidden, byId('main').hidden] = [true, false];
    showHealth(status);
    showLimits(status);
    if (performance.now() >= usageDue) {
      usageDue = performance.now() + USAGE_EVERY;
      showUsage();
    }
    await showClients();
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
byId('by').addEventListener('change', showClients);
poll();
