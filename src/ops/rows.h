// Every RowOp's run_task(team, op, task), and its members(op): how many of a team it can keep busy.
#pragma once

#include "ops/ngram.h"
#include "ops/row_op.h"
#include "ops/sandwich.h"
#include "ops/streams.h"
