-- Notes who owns some stored responses, forgets the oldest past a limit, and looks one up.
local prefix, batch = KEYS[1], cjson.decode(ARGV[1])
local owners, order = prefix .. 'responses', prefix .. 'responses:order'
for _, response in ipairs(batch.owners) do
  if redis.call('HSET', owners, response[1], response[2]) == 1
    and redis.call('RPUSH', order, response[1]) > batch.most then
    redis.call('HDEL', owners, redis.call('LPOP', order))
  end
end
return batch.wanted and redis.call('HGET', owners, batch.wanted)
