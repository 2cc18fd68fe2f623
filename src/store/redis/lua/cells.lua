-- A cell in Redis: how it is stored, and how it judges a charge. docs/stored-data.md gives the format.

local USED, HELD, LOCKED, QUEUED, TOO_LARGE, SHARE = 1, 2, 3, 4, 5, 6
local RESERVE_PARTS = 1024

-- If the server's clock has stepped back, or a failover has brought a slower one, moves the cell's times back with it.
-- Gives the size of the step. A fixed window that is only a little ahead is left so, or it could be given twice.
local function rewind(c)
  local step = c.at - now
  if not is_own_clock or step <= (is_fixed(c) and max(c.period / 2, 1e6) or 1e6) then return 0 end
  c.at, c.locked_until, c.dirty = now, max(c.locked_until - step, 0), true
  if c.algorithm == SLIDING_LOG and c.used > 0 then
    c.rest = c.rest - step
    local entries = redis.call('LRANGE', c.log, 0, -1)
    redis.call('DEL', c.log)
    for _, entry in ipairs(entries) do
      local at, units = struct.unpack('<dd', entry)
      redis.call('RPUSH', c.log, struct.pack('<dd', at - step, units))
    end
  end
  return step
end

-- Reads the charge at `index`, and its cell as it is stored, brought up to now.
local function read(index)
  local algorithm, count, period, capacity, age, units, ahead, reserve, max_wait, term, longest, mode, shadow, id,
    amount, back, ends, later = struct.unpack(CHARGE, ARGV[3 + index])
  local c = {
    key = KEYS[2 * index - 1], log = KEYS[2 * index],
    algorithm = algorithm, count = count, period = period, capacity = capacity,
    units = units, ahead = ahead, reserve = reserve, max_wait = max_wait, term = term, longest = longest,
    mode = mode, shadow = shadow == 1, id = id, amount = amount, back = back, ends = ends, later = later,
    at = now, used = 0, rest = 0, locked_until = 0, strikes = 0, held = 0, leased = 0, claims = {}, dirty = false,
    marks = '', stored_at = 0,
  }
  local stored = redis.call('GET', c.key)
  if not stored then return c end

  c.at, c.used, c.rest, c.count, c.period, c.locked_until, c.strikes = struct.unpack(HEAD, stored)
  c.stored_at = c.at
  local step = rewind(c)
  -- Only a new request brings new numbers. One that is ending may have begun before a reload.
  if operation == 'take' and (c.count ~= count or c.period ~= period) then
    -- The old numbers govern until the caller's reload, if that came after the last request, or else until now.
    advance(c, now - age > c.at and now - age or now)
    if algorithm == TOKEN_BUCKET then
      local carry
      carry, c.rest = divide(round_up(muldiv(c.rest, period, c.period)), period)
      c.used = c.used + carry
    end
    c.count, c.period, c.dirty = count, period, true
  end
  advance(c, now)
  if c.strikes > 0 and c.at >= c.locked_until + DAY then c.locked_until, c.strikes = 0, 0 end

  for offset = read_marks(c, stored), #stored, CLAIM_SIZE do
    local claim_id, kind, claimed, expires = struct.unpack(CLAIM, stored, offset)
    expires = expires - step
    if kind == ORIGIN then
      c.origin = { id = claim_id, restored = claimed }
    -- An expired hold is kept if this call settles it, since it has not been counted yet.
    elseif expires > now or (operation == 'settle' and claim_id == id) then
      c.claims[#c.claims + 1] = { id = claim_id, kind = kind, units = claimed, expires = expires }
      if kind == HOLD then c.held = c.held + claimed else c.leased = c.leased + claimed end
    else
      -- The claim has expired: its instance is gone, or cannot reach Redis. A hold with a negative id is then
      -- given back, and any other hold is spent.
      if kind == HOLD and claim_id < 0 then
        add_mark(c, claim_id, LAPSED)
      elseif kind == HOLD then
        spend(c, claimed)
      end
      c.dirty = true
    end
  end
  return c
end

local function load(index)
  local c = read(index)
  if #ARGV[3 + index] > CHARGE_SIZE then restore(c, struct.unpack('<dddddd', ARGV[3 + index], CHARGE_SIZE + 1)) end
  return c
end

-- The time from which the cell can be forgotten without changing any decision.
local function idle_at(c)
  local idle = c.strikes > 0 and c.locked_until + DAY or 0
  if c.used + c.rest > 0 then
    -- A bucket is kept for at least a period, in case a reload slows it.
    local ends = c.algorithm == TOKEN_BUCKET and max(free_at(c, c.capacity), c.at + c.period)
      or c.algorithm == SLIDING_LOG and c.at + c.period
      or is_fixed(c) and c.rest > 0 and own_end(c) + c.period / 2
      or window_end(c, c.at) + (c.algorithm == SLIDING_WINDOW and c.period or 0)
    idle = max(idle, ends)
  end
  for _, claim in ipairs(c.claims) do
    idle = max(idle, claim.expires + 2 * c.period)
  end
  return max(idle, marks_needed_until(c))
end

local function save(c)
  if not c.dirty then return end
  local idle = idle_at(c)
  if idle == 0 then
    redis.call('DEL', c.key, c.log)
    c.origin = nil
    return
  end
  local pieces = { struct.pack(HEAD, c.at, c.used, c.rest, c.count, c.period, c.locked_until, c.strikes), c.marks }
  if c.origin then pieces[3] = struct.pack(CLAIM, c.origin.id, ORIGIN, c.origin.restored, now + ORIGIN_LASTS) end
  for _, claim in ipairs(c.claims) do
    pieces[#pieces + 1] = struct.pack(CLAIM, claim.id, claim.kind, claim.units, claim.expires)
  end
  local value = table.concat(pieces)
  local ttl = whole(min(idle - now + grace, 3660 * DAY) / 1000)
  redis.call('SET', c.key, value, 'PX', ttl)
  if c.algorithm == SLIDING_LOG then redis.call('PEXPIRE', c.log, ttl) end
end

local function add_claim(c, kind, units, lasts)
  c.claims[#c.claims + 1] = { id = c.id, kind = kind, units = units, expires = now + lasts }
  if kind == HOLD then c.held = c.held + units else c.leased = c.leased + units end
  c.dirty = true
end

-- Removes and returns the hold or lease with the charge's id, if it is still there.
local function drop_claim(c)
  for index, claim in ipairs(c.claims) do
    if claim.id == c.id then
      if claim.kind == HOLD then c.held = c.held - claim.units else c.leased = c.leased - claim.units end
      c.dirty = true
      return table.remove(c.claims, index)
    end
  end
end

local function remaining(c)
  return max(c.capacity - occupied(c) - c.held, 0)
end

-- The time from which the charge would leave its reserve free. Returns nil if it already would.
local function reserve_free_at(c)
  local spare = max((c.capacity - c.units) * RESERVE_PARTS - c.reserve, 0)
  if c.algorithm == CONCURRENCY then return c.held * RESERVE_PARTS > spare and NEVER or nil end
  local free = free_at(c, c.capacity + c.held) - floor(spare / RESERVE_PARTS * c.period / c.count)
  return free > c.at and free or nil
end

-- Why the charge cannot be admitted, and until when. Returns nil if it can be admitted.
local function obstacle(c)
  if c.units > c.capacity then return TOO_LARGE, NEVER end
  if c.locked_until > c.at then return LOCKED, max(c.locked_until, c.units > 0 and free_at(c, c.units) or 0) end
  if c.units == 0 then return end
  if c.ahead > 0 then return QUEUED, free_at(c, c.ahead + c.units) end
  local reserve_free = c.reserve > 0 and reserve_free_at(c)
  if reserve_free then return SHARE, reserve_free end
  local used = occupied(c)
  if used + c.units > c.capacity then
    local free = free_at(c, c.units)
    if c.term == 0 or free <= c.at + c.max_wait then return USED, free end
    c.locked_until = max(c.at + min(c.term * 2 ^ min(c.strikes, 48), c.longest), free)
    c.strikes, c.dirty = c.strikes + 1, true
    return LOCKED, c.locked_until
  end
  local wanted = c.held + c.units
  if used + wanted > c.capacity then return HELD, wanted > c.capacity and NEVER or free_at(c, wanted) end
end
