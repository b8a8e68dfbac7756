-- Listing, retrying and cancelling many jobs. Redis serves nobody else during a call, so each call
-- looks at one short stretch of an index, and answers with the cursor for the next.
--
-- A request has the `index`, any of the filters `state`, `group`, `tenant` and `model`, and the
-- cursor `after`.

local Listing = {}

local LISTED_AT_ONCE, CHANGED_AT_ONCE = 250, 50

local function describe(id)
  local state, model, group, tenant, priority, queue, submitted, worker, code, message =
    unpack(call('HMGET', key('job', id), 'state', 'model', 'group', 'tenant', 'priority', 'lane',
      'submitted', 'worker', 'code', 'message'))
  return {
    id = id, model = model, state = code and 'failed' or state, group = group or nil,
    tenant = tenant or nil, priority = priority or (queue ~= 'takeover' and queue) or 'normal',
    age = (clock() - submitted) / 1000, worker = worker or nil,
    error = code and { code = code, message = message } or nil,
  }
end

local function matches(request, described)
  for _, filter in ipairs({ 'state', 'group', 'model' }) do
    if request[filter] and request[filter] ~= described[filter] then return false end
  end
  return true
end

-- Calls `visit` with each matching job's description, `most` times at most. Answers with the cursor
-- to go on after, or false at the end.
local function walk(request, newest_first, most, visit)
  local after = request.after or ''
  if not Index.catch_up() then return after end
  local start, stop, order = '-', request.before and '(' .. request.before or '+', {}
  if newest_first then start, stop, order = '+', '-', { 'REV' } end
  local members = call('ZRANGE', Index.key(request.index, request.tenant),
    after ~= '' and '(' .. after or start, stop, 'BYLEX', 'LIMIT', 0, LISTED_AT_ONCE, unpack(order))
  for _, member in ipairs(members) do
    if most == 0 then return after end
    local id = Index.resolve(request.index, request.tenant, member)
    local described = id and describe(id)
    if described and matches(request, described) then
      visit(described)
      most = most - 1
    end
    after = member
  end
  return #members == LISTED_AT_ONCE and after
end

-- Unfinished jobs come oldest first, and failed ones latest first.
function Listing.list(request)
  local jobs = {}
  local after = walk(request, request.index == 'failed', request.limit, function(described)
    jobs[#jobs + 1] = described
  end)
  return { after = after, jobs = jobs }
end

-- A Batch would answer by submitting its next lines. See batches/store.lua in the gateway.
local function cancel_batches(request)
  for _, id in ipairs(call('ZRANGE', 'tokenspool:feeds', 0, -1)) do
    local created, tenant = unpack(call('HMGET', key('batch', id), 'created_at', 'tenant'))
    if created and (request.group or id) == id and (request.tenant or tenant) == tenant then
      call('HSET', key('batch', id), 'purged', 1)
    end
  end
end

-- The newest go first. Otherwise workers would start the next job each time that one is cancelled.
function Listing.cancel(request, now)
  if not (request.after or request.model or request.state) then cancel_batches(request) end
  local count = 0
  local after = walk(request, true, CHANGED_AT_ONCE, function(described)
    Endings.contained(described.id, Jobs.cancel, find(described.id), now)
    count = count + 1
  end)
  return { after = after, count = count }
end

-- It stops at the time `before`, that of the first call, or it would meet jobs that fail again.
function Listing.retry(request, now)
  local answer = { before = request.before or now + 1, count = 0, refused = 0 }
  request.before = answer.before
  answer.after = walk(request, false, CHANGED_AT_ONCE, function(described)
    local refusal = Submit.retry(find(described.id), now)
    local tally = refusal and 'refused' or 'count'
    answer[tally], answer.cause = answer[tally] + 1, answer.cause or refusal
  end)
  return answer
end

return Listing
