-- Where jobs wait. A model has a queue for each priority, and workers empty the highest first. A
-- started job that loses its lease holder goes to the front of its queue. The fourth queue,
-- `takeover`, is for stored jobs that were started before records had a priority.
--
-- Only the next few job ids of a queue are on Celery's list. The rest wait in a backlog, with one
-- sorted set for each group, and the groups refill the list in turn.

local Queue = {}

local LONGEST_LIST = 256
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
  call('ZADD', Queue.waiting_key(model, queue), place, id)
  call(in_front and 'RPUSH' or 'LPUSH', Queue.list_key(model, queue), message)
end

---------------------------------------------------------------------------------------------------
-- Groups
--
-- The list is first come, first served, so it is kept short: about as many jobs as one worker takes
-- at once. Jobs with no group are in the one named ''. Workers know nothing of groups.

function Queue.backlog_key(model, priority) return key('backlog:' .. priority, model) end
local function turns_key(model, priority) return key('turns:' .. priority, model) end
local function group_key(model, priority, name)
  return key('group:' .. priority, model .. SEPARATOR .. name)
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
  return call('EXISTS', turns_key(model, priority)) == 1
end

function Queue.join_backlog(model, priority, id, group)
  local backlog, turns = Queue.backlog_key(model, priority), turns_key(model, priority)
  local members = group_key(model, priority, group)
  local place = next_score(backlog)
  call('ZADD', backlog, place, id)
  if call('EXISTS', members) == 0 then call('ZADD', turns, next_score(turns), group) end
  call('ZADD', members, place, id)
end

local function leave_backlog(job)
  if call('ZREM', Queue.backlog_key(job.model, job.queue), job.id) == 0 then return end
  local group = call('HGET', job.record, 'group') or ''
  local members = group_key(job.model, job.queue, group)
  call('ZREM', members, job.id)
  if call('EXISTS', members) == 0 then call('ZREM', turns_key(job.model, job.queue), group) end
end

function Queue.refill_list(model, priority)
  if not Queue.has_backlog(model, priority) then return end
  local turns, room = turns_key(model, priority), Queue.room_in_list(model, priority)
  while room > 0 do
    local group = call('ZPOPMIN', turns)[1]
    if not group then return end
    local members, back = group_key(model, priority, group), next_score(turns)
    local alone = back == 1 -- Then it has all the turns, and takes them at once.
    local taken = call('ZPOPMIN', members, alone and room or 1)
    for index = 1, #taken, 2 do
      call('ZREM', Queue.backlog_key(model, priority), taken[index])
      Queue.push(model, priority, taken[index])
      room = room - 1
    end
    if call('EXISTS', members) == 1 then call('ZADD', turns, back, group) end
  end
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
  call('HDEL', job.record, 'owner', 'strike_limit')
end

function Queue.hand_over(job)
  end_lease(job)
  Queue.enqueue(job, job.priority or 'takeover', true)
end

return Queue
