-- Stores a response or finds some, as responses/store.py does. All that it is given is sealed.
-- A tenant's hash has r:ID for a response, i:ID for an item's response, l:KEY for a link of a
-- conversation and u:KEY for that link's users. A link is its parent's key, a space and its item.
local prefix, asked = KEYS[1] .. 'stored', cjson.decode(ARGV[1])
local sizes, total = prefix .. ':sizes', prefix .. ':bytes'

local function shelf_of(tenant)
  return prefix .. ':shelf:' .. tenant, prefix .. ':order:' .. tenant
end

local function count(tenant, bytes)
  redis.call('ZINCRBY', sizes, bytes, tenant)
  redis.call('INCRBY', total, bytes)
end

local function split(link)
  local space = string.find(link, ' ', 1, true)
  return string.sub(link, 1, space - 1), string.sub(link, space + 1)
end

local function touch(order, id)
  redis.call('ZADD', order, redis.call('INCR', prefix .. ':uses'), id)
end

local function remove(tenant, id)
  local shelf, order = shelf_of(tenant)
  local kept = redis.call('HGET', shelf, 'r:' .. id)
  redis.call('ZREM', order, id)
  if not kept then
    return
  end
  local response = cjson.decode(kept)
  local key, freed = response.last, #kept + asked.entry_bytes * (1 + #response.items)
  redis.call('HDEL', shelf, 'r:' .. id)
  for _, item in ipairs(response.items) do
    if redis.call('HGET', shelf, 'i:' .. item) == id then
      redis.call('HDEL', shelf, 'i:' .. item)
    end
  end
  while key ~= '' and redis.call('HINCRBY', shelf, 'u:' .. key, -1) == 0 do
    local link = redis.call('HGET', shelf, 'l:' .. key)
    redis.call('HDEL', shelf, 'l:' .. key, 'u:' .. key)
    key, freed = split(link), freed + asked.entry_bytes + #link
  end
  count(tenant, -freed)
end

local function put(tenant, id, response, links)
  local shelf, order = shelf_of(tenant)
  remove(tenant, id)
  local kept = cjson.encode(response)
  local added, at = #kept + asked.entry_bytes * (1 + #response.items), #links
  while at > 0 and redis.call('HINCRBY', shelf, 'u:' .. links[at][1], 1) == 1 do
    local link = (at > 1 and links[at - 1][1] or '') .. ' ' .. links[at][2]
    redis.call('HSET', shelf, 'l:' .. links[at][1], link)
    added, at = added + asked.entry_bytes + #link, at - 1
  end
  redis.call('HSET', shelf, 'r:' .. id, kept)
  for _, item in ipairs(response.items) do
    redis.call('HSET', shelf, 'i:' .. item, id)
  end
  touch(order, id)
  count(tenant, added)
end

local function make_room()
  while tonumber(redis.call('GET', total) or 0) > asked.budget_bytes do
    local fullest = redis.call('ZRANGE', sizes, -1, -1, 'WITHSCORES')
    if not fullest[1] then
      return redis.call('DEL', total)
    end
    local oldest = redis.call('ZRANGE', select(2, shelf_of(fullest[1])), 0, 0)[1]
    if oldest then
      remove(fullest[1], oldest)
    else -- the store's own eviction has taken its keys
      redis.call('DEL', (shelf_of(fullest[1])))
      redis.call('ZREM', sizes, fullest[1])
      redis.call('DECRBY', total, fullest[2])
    end
  end
end

-- Each is the part that was asked for, and then any conversation from its last item to its first.
local function find(tenant, ids, part)
  local shelf, order = shelf_of(tenant)
  local found, seen = {}, {}
  for _, given in ipairs(ids) do
    local id = redis.call('HGET', shelf, 'i:' .. given) or given
    local kept = not seen[id] and redis.call('HGET', shelf, 'r:' .. id)
    if kept then
      local response = cjson.decode(kept)
      local parts = {part == 'body' and response.body or response.output}
      local key = part == 'conversation' and response.last or ''
      while key ~= '' do
        local parent, item = split(redis.call('HGET', shelf, 'l:' .. key))
        key, parts[#parts + 1] = parent, item
      end
      found[#found + 1], seen[id] = parts, true
      touch(order, id)
    end
  end
  return found
end

if asked.ids then
  return find(asked.tenant, asked.ids, asked.part)
end
put(asked.tenant, asked.id, asked.response, asked.links)
make_room()
