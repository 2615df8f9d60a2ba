-- One gateway's heartbeat: it stays a member, keeps or takes its leases, and swaps registers.
local prefix, beat = KEYS[1], cjson.decode(ARGV[1])
local members, own = prefix .. 'gateways', prefix .. 'gateway:' .. beat.id

local is_new = redis.call('HSET', own, 'member', beat.member)
redis.call('PEXPIRE', own, beat.lease_ms)
redis.call('SADD', members, beat.id)
local live = {}
for _, id in ipairs(redis.call('SMEMBERS', members)) do
  local member = redis.call('HGET', prefix .. 'gateway:' .. id, 'member')
  if member then
    table.insert(live, member)
  else
    redis.call('SREM', members, id)
  end
end

local holders = {}
for at, lease in ipairs(beat.leases) do
  local key = prefix .. 'router:' .. lease.name
  local holder = redis.call('GET', key) or ''
  if lease.is_wanted and (holder == '' or holder == beat.id) then
    redis.call('SET', key, beat.id, 'PX', beat.lease_ms)
    holder = beat.id
  elseif holder == beat.id then
    redis.call('DEL', key)
    holder = ''
  end
  holders[at] = holder
end

-- A register holds [stamp, value] as JSON. The later stamp wins, and null is a deletion.
local registers, revision = prefix .. 'registers', prefix .. 'revision'
for name, entry in pairs(beat.registers) do
  local held = redis.call('HGET', registers, name)
  if not held or cjson.decode(held)[1] < cjson.decode(entry)[1] then
    redis.call('HSET', registers, name, entry)
    redis.call('DEL', revision)
  end
end
redis.call('SET', revision, beat.next_revision, 'NX')
local latest, entries = redis.call('GET', revision), false
if latest ~= beat.revision or next(beat.registers) then
  entries = redis.call('HGETALL', registers)
  for at = 1, #entries, 2 do
    local entry = cjson.decode(entries[at + 1])
    if entry[2] == cjson.null and entry[1] < beat.forget_before_ms then
      redis.call('HDEL', registers, entries[at])
    end
  end
end
return {is_new, live, holders, latest, entries}
