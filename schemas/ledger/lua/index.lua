-- Two indexes of jobs: `unfinished` and `failed`. Each has one sorted set for all jobs, and one for
-- each tenant's. A member is a time of 13 digits followed by an id, and every score is 0. So members
-- sort by age, and any of them can serve as a cursor.

local Index = {}

local UNINDEXED = 'tokenspool:unindexed'
local SCANNED_AT_ONCE = 500
-- The field of the record that has the member's time.
local TIME_FIELDS = { unfinished = 'submitted', failed = 'failed' }

function Index.key(kind, tenant) return key(kind, tenant or '') end

function Index.add(kind, time, id, tenant)
  local member = time .. id
  call('ZADD', Index.key(kind), '0', member)
  if tenant then call('ZADD', Index.key(kind, tenant), '0', member) end
end

function Index.remove(kind, time, id, tenant)
  local member = time .. id
  call('ZREM', Index.key(kind), member)
  if tenant then call('ZREM', Index.key(kind, tenant), member) end
end

-- The member's job id. If the record has expired or was deleted, the member is dropped instead.
function Index.resolve(kind, tenant, member)
  local time, id = member:sub(1, 13), member:sub(14)
  if redis.pcall('HGET', key('job', id), TIME_FIELDS[kind]) == time then return id end
  call('ZREM', Index.key(kind, tenant), member)
end

-- Looks at the oldest few, which keeps pace with expiry if it is called for each new member.
function Index.prune(kind, tenant)
  for _, member in ipairs(call('ZRANGE', Index.key(kind, tenant), 0, 1)) do
    Index.resolve(kind, tenant, member)
  end
end

-- Version 6 had no index. Its jobs are added a few at a time, once somebody asks for a list.
function Index.migrate()
  if call('EXISTS', MODELS) == 1 then call('SET', UNINDEXED, 0) end
end

-- Answers whether the index is complete.
function Index.catch_up()
  local cursor = call('GET', UNINDEXED)
  if not cursor then return true end
  local prefix = key('job', '')
  local found = call('SCAN', cursor, 'MATCH', prefix .. '*', 'COUNT', SCANNED_AT_ONCE, 'TYPE', 'hash')
  for _, record in ipairs(found[2]) do
    local state, submitted, tenant = unpack(call('HMGET', record, 'state', 'submitted', 'tenant'))
    if submitted and state ~= 'done' then
      Index.add('unfinished', submitted, record:sub(#prefix + 1), tenant)
    end
  end
  if found[1] == '0' then call('DEL', UNINDEXED) else call('SET', UNINDEXED, found[1]) end
  return false
end

-- At least as many as any model has queued, and quicker to count.
function Index.most_unfinished()
  return call('EXISTS', UNINDEXED) == 1 and math.huge or call('ZCARD', Index.key('unfinished'))
end

-- No job is unfinished, so whatever is left is of records that somebody deleted.
function Index.clear() call('UNLINK', Index.key('unfinished'), UNINDEXED) end

return Index
