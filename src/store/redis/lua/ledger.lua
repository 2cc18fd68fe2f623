-- Adds a batch of usage to a day's hash, once. It is a script of its own.
-- KEYS are the batch's mark and the hash. ARGV is: how long each of those lasts; the most fields that the hash may
-- have, and the name for whoever is past that; and then for each row its kind of payer, its name and five counts.

if not redis.call('SET', KEYS[1], 1, 'NX', 'EX', ARGV[1]) then return 0 end
local is_full = redis.call('HLEN', KEYS[2]) >= tonumber(ARGV[3])
for row = 5, #ARGV, 7 do
  local payer, name = ARGV[row], ARGV[row + 1]
  if is_full and redis.call('HEXISTS', KEYS[2], payer .. ':0:' .. name) == 0 then name = ARGV[4] end
  for offset, count in ipairs({ '0', '1', '2', '3', '4' }) do
    local number = ARGV[row + 1 + offset]
    if count == '0' or number ~= '0' then redis.call('HINCRBY', KEYS[2], payer .. ':' .. count .. ':' .. name, number) end
  end
end
redis.call('EXPIRE', KEYS[2], ARGV[2])
return 1
