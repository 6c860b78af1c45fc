// What steps give, on its way to Python from an engine in this process or from ranks in others.
#pragma once

#include "engine/report.h"

namespace expertly::python {

// The last byte of a packed report. A rank's other messages are pickles, which end with a full stop.
constexpr char kReportMark = 'R';

// Moves the events of `later` to the end of `report`.
void extend(Report& report, Report& later);

}  // namespace expertly::python
