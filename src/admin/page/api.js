// Calls to the admin API.

const TOKEN = 'weir-token';
/** A gateway that takes longer than this, in milliseconds, counts as not answering. */
const PATIENCE = 3000;

export const hasToken = () => Boolean(sessionStorage.getItem(TOKEN));
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

const failure = (message, status) => Object.assign(new Error(message), { status });

/** With a `body`, it is a POST. */
export async function api(command, body) {
  const token = sessionStorage.getItem(TOKEN);
  // A browser cannot send such a token at all.
  if (token && /[^ -~]/.test(token)) throw failure('Wrong token.', 401);
  const answer = await fetch(`v1/${command}`, {
    method: body ? 'POST' : 'GET',
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(PATIENCE),
  });
  const content = await answer.json();
  if (!answer.ok) throw failure(content.detail, answer.status);
  return content;
}
