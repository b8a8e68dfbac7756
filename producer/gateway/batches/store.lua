-- Files and batches: every change of one is an atomic call of a function in this file. It is a
-- script and no part of the ledger's library, so each gateway runs the version that it came with.
-- Every call is safe to send again after a lost reply.
--
-- Keys, each under `tokenspool:`. Gateways make the ids, which sort by the time of their making.
--
--   file:<id>         hash     format, id, filename, purpose, bytes, created_at, kept_until, any
--                              tenant; while it is uploaded: received; once a batch has used it: readers
--   content:<id>      list     a file's bytes, in parts. What a batch has answered so far is in
--                              content:<batch>:output and content:<batch>:error
--   batch:<id>        hash     format, the fields of `BatchRecord` in records.py, the lease's owner,
--                              and `purged` once the ledger has cancelled its group or its tenant
--   answered:<id>     bitmap   the lines of a batch that are in one of its two files
--   files, batches    zset     the ids to list, all with the score 0
--   feeds             zset     the batches that have not ended, by the end of their lease
--   sizes             hash     the bytes that each content holds, or has reserved
--   expiries          zset     files and batches, by when to take them out of the keys above
--
-- Times are milliseconds on Redis's clock.

local FORMAT = 2 -- A batch of format 1 lacks `reasoning`, and its jobs are of format 1 too.
local LEASE = 5000
local UPLOAD_TIMEOUT = 60 * 1000 -- After its last part, an unfinished upload is dropped.
local SMALL_PART_BYTES = 64 * 1024
local MAX_SWEPT = 1000

local FEEDS, SIZES, EXPIRIES = 'tokenspool:feeds', 'tokenspool:sizes', 'tokenspool:expiries'
local LISTS = { file = 'tokenspool:files', batch = 'tokenspool:batches' }

local call = redis.call
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function key(kind, id) return 'tokenspool:' .. kind .. ':' .. id end

-- A record of a later format is left to the gateways that know it.
local function find(kind, id)
  local fields, record = call('HGETALL', key(kind, id)), {}
  for index = 1, #fields, 2 do record[fields[index]] = fields[index + 1] end
  return record.format and tonumber(record.format) <= FORMAT and record or false
end

local function update(kind, id, fields)
  for name, value in pairs(fields) do call('HSET', key(kind, id), name, value) end
end

-- A file that was deleted or has expired stays in Redis, unseen, while a batch reads it. A request
-- with `only_tenant` sees nobody else's records.
local function find_visible(kind, id, only_tenant)
  local record = find(kind, id)
  if not record or record.received or (only_tenant or record.tenant) ~= record.tenant then return false end
  return tonumber(record.kept_until or now + 1) > now and record
end

---------------------------------------------------------------------------------------------------
-- Retention. Redis frees the large keys by itself, and `sweep` tidies up after it.

local function schedule_removal(kind, id)
  local kept_until, readers = unpack(call('HMGET', key(kind, id), 'kept_until', 'readers'))
  if tonumber(readers or 0) > 0 then
    call('PERSIST', key(kind, id))
    call('PERSIST', key('content', id))
    call('ZREM', EXPIRIES, id)
  elseif kept_until then
    call('PEXPIREAT', key(kind, id), kept_until)
    call('PEXPIREAT', key('content', id), kept_until)
    call('ZADD', EXPIRIES, kept_until, id)
  end
end

local function keep(kind, id, milliseconds)
  update(kind, id, { kept_until = now + milliseconds })
  schedule_removal(kind, id)
end

local function sweep()
  for _, id in ipairs(call('ZRANGE', EXPIRIES, '-inf', now, 'BYSCORE', 'LIMIT', 0, MAX_SWEPT)) do
    for _, set in ipairs({ LISTS.file, LISTS.batch, EXPIRIES }) do call('ZREM', set, id) end
    call('HDEL', SIZES, id)
  end
end

local function count_reader(file, change)
  if call('EXISTS', key('file', file)) == 0 then return end
  call('HINCRBY', key('file', file), 'readers', change)
  schedule_removal('file', file)
end

---------------------------------------------------------------------------------------------------
-- Files

local functions = {}

local function append(id, bytes)
  local last = call('LINDEX', key('content', id), -1)
  if last and #last < SMALL_PART_BYTES then
    call('LSET', key('content', id), -1, last .. bytes)
  else
    call('RPUSH', key('content', id), bytes)
  end
end

local function add_file(id, fields)
  update('file', id, fields)
  update('file', id, { format = FORMAT, id = id, created_at = now })
  call('HSET', SIZES, id, fields.bytes)
end

local function publish_file(id, retention)
  call('HDEL', key('file', id), 'received')
  call('ZADD', LISTS.file, 0, id)
  keep('file', id, retention)
end

-- Reserves room for the file. If there is none, it answers with the bytes that are stored.
function functions.begin_upload(request)
  if find('file', request.id) then return false end
  sweep()
  local stored = 0
  for _, bytes in ipairs(call('HVALS', SIZES)) do stored = stored + bytes end
  if stored + request.bytes > request.max_stored_bytes then return stored end
  add_file(request.id, { filename = request.filename, purpose = request.purpose,
    bytes = request.bytes, received = 0, tenant = request.tenant })
  keep('file', request.id, UPLOAD_TIMEOUT)
  return false
end

-- Answers with the file, or false if Redis has lost an earlier part.
function functions.upload_part(request)
  local file = find('file', request.id)
  if not file or tonumber(file.received or file.bytes) < request.offset then return false end
  if tonumber(file.received) == request.offset then
    append(file.id, request.part)
    if call('HINCRBY', key('file', file.id), 'received', #request.part) < tonumber(file.bytes) then
      keep('file', file.id, UPLOAD_TIMEOUT)
    else
      publish_file(file.id, request.retention)
    end
  end
  return find('file', file.id)
end

function functions.delete_file(request)
  if find('file', request.id) then keep('file', request.id, 0) end
  return true
end

function functions.get(request) return find_visible(request.kind, request.id, request.only_tenant) end

-- Answers with records, and with the id to go on after, unless they were the last.
function functions.list(request)
  local start, stop, order = '-', '+', {}
  if request.descending then start, stop, order = '+', '-', { 'REV' } end
  local ids = call('ZRANGE', LISTS[request.kind], request.after and '(' .. request.after or start,
    stop, 'BYLEX', 'LIMIT', 0, request.count, unpack(order))
  local records = {}
  for _, id in ipairs(ids) do
    records[#records + 1] = find_visible(request.kind, id, request.only_tenant) or nil
  end
  return { records, ids[request.count] or false }
end

---------------------------------------------------------------------------------------------------
-- Batches

local function find_unfinished(id) return call('ZSCORE', FEEDS, id) and find('batch', id) end

-- Answers with the batch, or false if there is no such input file.
function functions.create(request)
  local batch = request.batch
  if find('batch', batch.id) then return find('batch', batch.id) end
  local file = find_visible('file', batch.input_file_id, request.only_tenant)
  if not file then return false end
  count_reader(file.id, 1)
  update('batch', batch.id, batch)
  update('batch', batch.id, { format = FORMAT, status = 'validating', input_bytes = file.bytes,
    created_at = now, expires_at = now + request.lifetime })
  call('ZADD', LISTS.batch, 0, batch.id)
  call('ZADD', FEEDS, 0, batch.id)
  return find('batch', batch.id)
end

local function cancel(batch)
  if batch.status ~= 'cancelling' then
    update('batch', batch.id, { status = 'cancelling', cancelling_at = now, ending = 'cancelled' })
  end
end

function functions.cancel(request)
  local batch = find_visible('batch', request.id, request.only_tenant)
  if batch and find_unfinished(batch.id) then cancel(batch) end
  return batch and find('batch', batch.id)
end

---------------------------------------------------------------------------------------------------
-- Feeding. A lease only spares gateways from doing the same work. It is `answered` that keeps a
-- line from being written twice, so a gateway that has lost its lease unawares does no harm.

local function lease(batch, owner)
  call('ZADD', FEEDS, now + LEASE, batch.id)
  update('batch', batch.id, { owner = owner })
  if batch.purged then
    cancel(batch)
  elseif not batch.ending and tonumber(batch.expires_at) <= now then
    update('batch', batch.id, { ending = 'expired' })
  end
  return find('batch', batch.id)
end

-- Extends a gateway's leases, and gives it up to `room` batches that nobody feeds, starting with the
-- one that has waited longest. Answers with all the batches that it has now.
function functions.renew(request)
  sweep()
  local batches = {}
  for _, id in ipairs(request.ids) do
    local batch = find_unfinished(id)
    if batch and batch.owner == request.owner then
      batches[#batches + 1] = lease(batch, request.owner)
    end
  end
  local most = #batches + request.room
  for _, id in ipairs(call('ZRANGE', FEEDS, '-inf', now, 'BYSCORE')) do
    if #batches == most then break end
    local batch = find('batch', id)
    if batch then
      batches[#batches + 1] = lease(batch, request.owner)
    elseif call('EXISTS', key('batch', id)) == 0 then
      call('ZREM', FEEDS, id)
    end
  end
  return batches
end

function functions.hand_back(request)
  for _, id in ipairs(request.ids) do
    local batch = find_unfinished(id)
    if batch and batch.owner == request.owner then call('ZADD', FEEDS, now, id) end
  end
  return true
end

-- Records what validation found, unless another gateway has. Answers with the batch.
function functions.start(request)
  local batch = find_unfinished(request.id)
  if batch and not batch.total then
    update('batch', batch.id, { total = request.total, models = request.models })
    if not batch.ending then
      update('batch', batch.id, { status = 'in_progress', in_progress_at = now })
    end
  end
  return find_unfinished(request.id)
end

-- Says why the batch is not going on. With no `errors`, it is going on again.
function functions.explain(request)
  if not find_unfinished(request.id) then return false end
  if request.errors then update('batch', request.id, { errors = request.errors }) end
  if not request.errors then call('HDEL', key('batch', request.id), 'errors') end
  return true
end

-- Each answer is a line's index, its file ('output' or 'error'), its text, and what to count for it.
function functions.record(request)
  if not find_unfinished(request.id) then return false end
  local texts, sums = {}, {}
  for _, answer in ipairs(request.answers) do
    local index, file, text, counts = unpack(answer)
    if call('SETBIT', key('answered', request.id), index, 1) == 0 then
      texts[file] = texts[file] or {}
      table.insert(texts[file], text)
      for name, count in pairs(counts) do sums[name] = (sums[name] or 0) + count end
    end
  end
  for file, lines in pairs(texts) do
    local content, bytes = request.id .. ':' .. file, table.concat(lines)
    append(content, bytes)
    call('HINCRBY', SIZES, content, #bytes)
  end
  for name, sum in pairs(sums) do call('HINCRBY', key('batch', request.id), name, sum) end
  return true
end

-- With `errors` the batch fails. Otherwise it ends only if every line has its answer, which a
-- Redis that has lost its latest writes may no longer have. Answers whether it has ended.
function functions.finish(request)
  local batch = find_unfinished(request.id)
  if not batch then return true end
  batch.ending = batch.ending or (batch.purged and 'cancelled')
  local status = request.errors and 'failed' or batch.ending or 'completed'
  if request.errors then
    update('batch', batch.id, { errors = request.errors })
  elseif call('BITCOUNT', key('answered', batch.id)) ~= tonumber(batch.total) then
    return false
  end
  for file, id in pairs(request.file_ids) do
    local content = batch.id .. ':' .. file
    if call('EXISTS', key('content', content)) == 1 then
      call('RENAME', key('content', content), key('content', id))
      add_file(id, { filename = batch.id .. '_' .. file .. '.jsonl', purpose = 'batch_output',
        bytes = call('HGET', SIZES, content), tenant = batch.tenant })
      publish_file(id, tonumber(batch.output_retention))
      update('batch', batch.id, { [file .. '_file_id'] = id })
    end
    call('HDEL', SIZES, content)
  end
  update('batch', batch.id, { status = status, ended_at = now })
  call('ZREM', FEEDS, batch.id)
  call('DEL', key('answered', batch.id))
  count_reader(batch.input_file_id, -1)
  keep('batch', batch.id, tonumber(batch.retention))
  return true
end

return cmsgpack.pack(functions[ARGV[1]](cmsgpack.unpack(ARGV[2])))
