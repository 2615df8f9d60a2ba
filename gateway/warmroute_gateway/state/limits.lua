-- Brings one gateway's counts up to date, and decides on the requests that wait there.
-- For each tenant it gives the places granted, and each bucket's level with each spend's excess.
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
local function spend(tenant, asked)
  local key, limit, excesses = prefix .. asked.unit .. ':' .. tenant.name, asked.limit, {}
  if limit == 0 then
    return {'0', {}}
  end
  local bucket = redis.call('HMGET', key, 'spent', 'at_ms')
  local leaked = math.max(0, now_ms - (bucket[2] or now_ms)) * limit / 60000
  local spent = math.max(math.max(0, (bucket[1] or 0) - leaked) + asked.adjustment, asked.least)
  for at, amount in ipairs(asked.spends) do
    local excess = math.max(0, spent + math.min(math.max(1, amount), limit) - limit)
    excesses[at] = tostring(excess)
    if excess == 0 then
      spent = spent + amount
    end
  end
  redis.call('HSET', key, 'spent', spent, 'at_ms', now_ms)
  redis.call('PEXPIRE', key, math.min(2 ^ 31, math.ceil(60000 * (1 + spent / limit))))
  return {tostring(spent), excesses}
end

-- A batch that its gateway has given up on can still arrive, after a later one.
if batch.number < tonumber(redis.call('HGET', own, 'batch') or 0) then
  return {}
end
redis.call('HSET', own, 'batch', batch.number)

local results = {}
for at, tenant in ipairs(batch.tenants) do
  local levels = {}
  for place, asked in ipairs(tenant.buckets) do
    levels[place] = spend(tenant, asked)
  end
  results[at] = {grant_places(tenant), levels}
end
redis.call('PEXPIRE', own, batch.lease_ms)
return results
