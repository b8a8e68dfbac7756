-- Stored responses: every change of one is an atomic call of a function in this file. Every call is
-- safe to send again after a lost reply.
--
-- A response holds only its own turn, and the id of the one before. So a conversation takes room in
-- proportion to its text, and each response keeps those before it from expiring.
--
-- Keys, each under `tokenspool:`.
--
--   response:<id>       hash   format; previous; tenant; and as JSON: response, input and, once it has
--                              ended, output. A background one then also has its job's chunks.
--   response-sizes      hash   the bytes of each response, and their `total`
--   response-expiries   zset   the responses, by when to take them out of the key above
--
-- Times are milliseconds on Redis's clock.

local FORMAT = 1
local OVERHEAD = 800 -- Bytes that Redis needs for a response, besides its fields' values.
local MAX_SWEPT = 1000
local SIZES, EXPIRIES = 'tokenspool:response-sizes', 'tokenspool:response-expiries'

local call = redis.call
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function key(id) return 'tokenspool:response:' .. id end

-- A record of a later format is left to the gateways that know it.
local function exists(id)
  return (tonumber(call('HGET', key(id), 'format')) or math.huge) <= FORMAT
end

-- A request with `only_tenant` sees nobody else's responses.
local function is_visible(id, only_tenant)
  return exists(id) and (not only_tenant or call('HGET', key(id), 'tenant') == only_tenant)
end

local function set_size(id, size)
  call('HINCRBY', SIZES, 'total', size - (call('HGET', SIZES, id) or 0))
  call('HSET', SIZES, id, size)
end

local function remove(id)
  set_size(id, 0)
  call('HDEL', SIZES, id)
  call('UNLINK', key(id))
  call('ZREM', EXPIRIES, id)
  if call('EXISTS', EXPIRIES) == 0 then call('DEL', SIZES) end
end

-- Redis frees a response by itself, and this tidies up after it.
local function sweep()
  for _, id in ipairs(call('ZRANGE', EXPIRIES, '-inf', now, 'BYSCORE', 'LIMIT', 0, MAX_SWEPT)) do
    remove(id)
  end
end

local function write(id, fields, retention)
  for name, value in pairs(fields) do call('HSET', key(id), name, value) end
  local size = OVERHEAD
  for _, name in ipairs(call('HKEYS', key(id))) do size = size + call('HSTRLEN', key(id), name) end
  set_size(id, size)
  while id and exists(id) do
    local is_later = call('ZADD', EXPIRIES, 'GT', 'CH', now + retention, id) == 1
    if is_later then call('PEXPIREAT', key(id), now + retention) end
    id = call('HGET', key(id), 'previous')
  end
end

local functions = {}

-- The bytes that all responses take. It is refused if Redis is at maxmemory.
function functions.size()
  sweep()
  return tonumber(call('HGET', SIZES, 'total')) or 0
end

-- A background response's job must outlast its own retention if no gateway runs when it ends. The
-- ledger sees to that for jobs whose notices a consumer group has yet to read.
function functions.add(request)
  if request.notices then
    redis.pcall('XGROUP', 'CREATE', request.notices, 'gateways', 0, 'MKSTREAM')
  end
  request.fields.format = FORMAT
  if not exists(request.id) then write(request.id, request.fields, request.retention) end
  return true
end

-- The first ending counts, and a deleted response stays deleted.
function functions.finish(request)
  if exists(request.id) and call('HEXISTS', key(request.id), 'output') == 0 then
    write(request.id, request.fields, request.retention)
  end
  return true
end

function functions.get(request)
  return is_visible(request.id, request.only_tenant)
    and call('HMGET', key(request.id), unpack(request.fields))
end

function functions.delete(request)
  return is_visible(request.id, request.only_tenant) and (remove(request.id) or true)
end

-- Answers with the items of a conversation, the latest turn's first, or with why there are none.
function functions.history(request)
  local id, room, parts = request.id, request.max_bytes, {}
  while id do
    if not is_visible(id, request.only_tenant) then return { 'missing', id } end
    local input, output, previous = unpack(call('HMGET', key(id), 'input', 'output', 'previous'))
    if not output then return { 'unfinished', id } end
    room = room - #input - #output
    if room < 0 then return { 'too_long', id } end
    parts[#parts + 1], parts[#parts + 2], id = output, input, previous
  end
  return { 'whole', parts }
end

-- The first notices of background jobs that have ended.
function functions.ended(request)
  sweep()
  return call('XRANGE', request.notices, '-', '+', 'COUNT', request.count)
end

return cmsgpack.pack(functions[ARGV[1]](cmsgpack.unpack(ARGV[2])))
