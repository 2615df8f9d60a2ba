-- Brings one gateway's counts up to date, and decides on the requests that wait there.
-- For each tenant it gives the places granted, the bucket's level, and each spend's excess.
local prefix, batch = KEYS[1], cjson.decode(ARGV[1])
local own = prefix .. 'gateway:' .. batch.id
local members = redis.call('SMEMBERS', prefix .. 'gateways')
local clock = redis.call('TIME')
local now_ms = clock[1] * 1000 + clock[2] / 1000

-- A gateway states its whole count, and that lapses with it. So no place can leak.
local function grant_places(tenant)
  local field, taken = 'requests:' .. tenant.name, tenant.requests
  for _, id in ipairs(tenant.wanted > 0 and members or {}) do
    if id ~= batch.id then
      taken = taken + (redis.call('HGET', prefix .. 'gateway:' .. id, field) or 0)
    end
  end
  local granted = math.max(0, math.min(tenant.wanted, tenant.max_requests - taken))
  if tenant.requests + granted > 0 then
    redis.call('HSET', own, field, tenant.requests + granted)
  else
    redis.call('HDEL', own, field)
  end
  return granted
end

-- The same leaking bucket as in quota.py.
local function spend_tokens(tenant)
  local key, limit, excesses = prefix .. 'tokens:' .. tenant.name, tenant.tokens_per_minute, {}
  if limit == 0 then
    return 0, {}
  end
  local bucket = redis.call('HMGET', key, 'spent', 'at_ms')
  local leaked = math.max(0, now_ms - (bucket[2] or now_ms)) * limit / 60000
  local spent = math.max(math.max(0, (bucket[1] or 0) - leaked) + tenant.adjustment, tenant.least)
  for at, tokens in ipairs(tenant.spends) do
    excesses[at] = math.ceil(math.max(0, spent + math.min(math.max(1, tokens), limit) - limit))
    if excesses[at] == 0 then
      spent = spent + tokens
    end
  end
  redis.call('HSET', key, 'spent', spent, 'at_ms', now_ms)
  redis.call('PEXPIRE', key, math.min(2 ^ 31, math.ceil(60000 * (1 + spent / limit))))
  return math.floor(spent), excesses
end

-- A batch that its gateway has given up on can still arrive, after a later one.
if batch.number < tonumber(redis.call('HGET', own, 'batch') or 0) then
  return {}
end
redis.call('HSET', own, 'batch', batch.number)

local results = {}
for at, tenant in ipairs(batch.tenants) do
  results[at] = {grant_places(tenant), spend_tokens(tenant)}
end
redis.call('PEXPIRE', own, batch.lease_ms)
return results
