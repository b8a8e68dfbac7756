-- Where jobs wait. A model has a queue for each priority, and workers empty the highest first. A
-- started job that loses its lease holder goes to the front of its queue. The fourth queue,
-- `takeover`, is for stored jobs that were started before records had a priority.
--
-- Only the next few job ids of a queue are on Celery's list. The rest wait in a backlog, with one
-- sorted set for each group, and the groups refill the list in turn.

local Queue = {}

local LONGEST_LIST, PARKED_AT_ONCE = 256, 1024
-- kombu's suffixes for priorities. keys.py has the same, for the workers.
local SUFFIXES = { takeover = '', high = '\6\0223', normal = '\6\0226', low = '\6\0229' }

function Queue.list_key(model, queue) return key('queue', model) .. SUFFIXES[queue] end
function Queue.waiting_key(model, queue) return key('waiting:' .. queue, model) end

---------------------------------------------------------------------------------------------------
-- Celery's list
--
-- Celery pops a message before its worker claims the job, and the worker may die in between. So a
-- sorted set shadows the list, and gives the jobs consecutive places. A job that is still there was
-- popped if its place is at most (the last place - the list's length). Messages of jobs that no
-- longer wait can only make that bound lower.

local function last_place(model, queue)
  return tonumber(call('ZRANGE', Queue.waiting_key(model, queue), '-1', '-1', 'WITHSCORES')[2]) or 0
end

function Queue.last_popped(model, queue)
  return last_place(model, queue) - call('LLEN', Queue.list_key(model, queue))
end

-- A job goes to the back of the list unless `in_front`.
function Queue.push(model, queue, id, in_front)
  local quoted = cjson.encode(id)
  local message = '{"body":"[[],{},{}]","content-type":"application/json",'
    .. '"content-encoding":"utf-8","headers":{"task":"tokenspool.take","id":' .. quoted .. '},'
    .. '"properties":{"delivery_tag":' .. quoted .. ',"delivery_info":{}}}'
  local place = in_front and Queue.last_popped(model, queue) or last_place(model, queue) + 1
  call('ZADD', Queue.waiting_key(model, queue), string.format('%d', place), id)
  call(in_front and 'RPUSH' or 'LPUSH', Queue.list_key(model, queue), message)
end

---------------------------------------------------------------------------------------------------
-- Tenants and groups
--
-- The list is first come, first served, so it is kept short: about as many jobs as one worker takes
-- at once. Tenants take turns to refill it, and each gives its turn to the next of its groups. Jobs
-- with no tenant, or no group, belong to the one named ''. Workers know nothing of this.

function Queue.backlog_key(model, priority) return key('backlog:' .. priority, model) end
local function tenants_key(model, priority) return key('tenant-turns:' .. priority, model) end
local function turns_key(model, priority, tenant)
  return key(owned('turns', tenant) .. ':' .. priority, model)
end
local function group_key(model, priority, tenant, name)
  return key(owned('group', tenant) .. ':' .. priority, model .. SEPARATOR .. name)
end

-- The score that puts a new member at the end of a sorted set.
local function next_score(set)
  return (tonumber(call('ZRANGE', set, '-1', '-1', 'WITHSCORES')[2]) or 0) + 1
end

function Queue.room_in_list(model, priority)
  local length = math.min(limit(model, 'slots', DEFAULT_SLOTS), LONGEST_LIST)
  return length - call('LLEN', Queue.list_key(model, priority))
end

function Queue.has_backlog(model, priority)
  return call('EXISTS', tenants_key(model, priority)) == 1
end

local function join_turns(turns, name) call('ZADD', turns, 'NX', next_score(turns), name) end

function Queue.join_backlog(model, priority, id, tenant, group)
  local backlog, members = Queue.backlog_key(model, priority), group_key(model, priority, tenant, group)
  local place = string.format('%d', next_score(backlog))
  call('ZADD', backlog, place, id)
  if call('EXISTS', members) == 0 then
    join_turns(turns_key(model, priority, tenant), group)
    join_turns(tenants_key(model, priority), tenant)
  end
  call('ZADD', members, place, id)
end

-- Version 6 had groups, and no tenants.
function Queue.migrate_turns(model)
  for _, priority in ipairs(PRIORITIES) do
    if call('EXISTS', turns_key(model, priority, '')) == 1 then
      join_turns(tenants_key(model, priority), '')
    end
  end
end

local function leave_backlog(job)
  local model, priority, tenant = job.model, job.queue, job.tenant or ''
  if call('ZREM', Queue.backlog_key(model, priority), job.id) == 0 then return end
  local group = call('HGET', job.record, 'group') or ''
  local members, turns = group_key(model, priority, tenant, group), turns_key(model, priority, tenant)
  call('ZREM', members, job.id)
  if call('EXISTS', members) == 1 then return end
  call('ZREM', turns, group)
  if call('EXISTS', turns) == 0 then call('ZREM', tenants_key(model, priority), tenant) end
end

-- Gives out `room` places in turn, and answers with how many are left. `take(name, count)` uses up
-- to `count` of them, and answers with how many it has used, and whether that name has more jobs.
local function take_turns(turns, room, take)
  while room > 0 do
    local name = call('ZPOPMIN', turns)[1]
    if not name then break end
    local back = next_score(turns)
    local alone = back == 1 -- Then it has all the turns, and takes them at once.
    local used, has_more = take(name, alone and room or 1)
    if has_more then call('ZADD', turns, back, name) end
    room = room - used
  end
  return room
end

function Queue.refill_list(model, priority)
  if not Queue.has_backlog(model, priority) then return end
  take_turns(tenants_key(model, priority), Queue.room_in_list(model, priority), function(tenant, room)
    local turns = turns_key(model, priority, tenant)
    local left = take_turns(turns, room, function(group, count)
      local members = group_key(model, priority, tenant, group)
      local taken = call('ZPOPMIN', members, count)
      for index = 1, #taken, 2 do
        call('ZREM', Queue.backlog_key(model, priority), taken[index])
        Queue.push(model, priority, taken[index])
      end
      return #taken / 2, call('EXISTS', members) == 1
    end)
    return room - left, call('EXISTS', turns) == 1
  end)
end

function Queue.refill_lists(model)
  for _, priority in ipairs(PRIORITIES) do Queue.refill_list(model, priority) end
end

---------------------------------------------------------------------------------------------------
-- Starting and ceasing to wait

-- The keys that hold a model's waiting jobs, but for the parked ones. All are sorted sets.
function Queue.waiting_keys(model)
  local keys = {}
  for _, queue in ipairs(QUEUES) do keys[#keys + 1] = Queue.waiting_key(model, queue) end
  for _, priority in ipairs(PRIORITIES) do keys[#keys + 1] = Queue.backlog_key(model, priority) end
  return keys
end

function Queue.count_waiting(model)
  local count = 0
  for _, set in ipairs(Queue.waiting_keys(model)) do count = count + call('ZCARD', set) end
  return count
end

function Queue.enqueue(job, queue, in_front)
  Queue.push(job.model, queue, job.id, in_front)
  call('HSET', job.record, 'lane', queue)
  if job.state == 'running' then call('HSET', key('resuming', job.model), job.id, queue) end
end

function Queue.dequeue(job)
  if not job.queue then return call('HDEL', key('parked', job.model), job.id) end
  local waiting = Queue.waiting_key(job.model, job.queue)
  if call('ZREM', waiting, job.id) == 0 then leave_backlog(job) end
  if job.state == 'running' then call('HDEL', key('resuming', job.model), job.id) end
  call('HDEL', job.record, 'lane', 'popped')
  -- What is left in the list is for jobs that were cancelled, and no worker need wade through it.
  if call('EXISTS', waiting) == 0 then call('UNLINK', Queue.list_key(job.model, job.queue)) end
end

function Queue.put_back(job)
  Queue.dequeue(job)
  Queue.enqueue(job, job.queue, true)
end

local function end_lease(job)
  call('ZREM', key('leases', job.model), job.id)
  call('HDEL', job.record, 'owner', 'worker', 'strike_limit')
end

-- It waits on no list, for a worker that has these weights to ask for it.
function Queue.park(job, weights)
  end_lease(job)
  call('HSET', key('parked', job.model), job.id, weights)
end

-- Each id and then its weights. If there are very many, a random part, so that no call takes long.
function Queue.some_parked(model)
  return call('HRANDFIELD', key('parked', model), PARKED_AT_ONCE, 'WITHVALUES')
end

function Queue.hand_over(job)
  Events.about_job('retried', job.id)
  end_lease(job)
  Queue.enqueue(job, job.priority or 'takeover', true)
end

return Queue
