-- For each key, ARGV has the request's own claim, the value to leave (empty to remove it), and its life in ms.
-- The reply for each is 1 if that was done, or else what is in the way: a value, or 0 for one that is no string.
local replies = redis.call('MGET', unpack(KEYS))
for i = 1, #KEYS do
  local found, value = replies[i], ARGV[3 * i - 1]
  if found and found ~= ARGV[3 * i - 2] then
    -- It is done, or another's.
  elseif value == '' then
    if found then redis.call('DEL', KEYS[i]) end
    replies[i] = 1
  elseif found then
    redis.call('SET', KEYS[i], value, 'PX', ARGV[3 * i])
    replies[i] = 1
  else
    replies[i] = redis.call('SET', KEYS[i], value, 'PX', ARGV[3 * i], 'NX') and 1 or 0
  end
end
return replies
