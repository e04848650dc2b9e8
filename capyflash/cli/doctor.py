"""`capyflash doctor`: prints each finding as it comes. Exits 1 if any check failed."""

import json
from collections import Counter
from dataclasses import asdict

from capyflash.cli.arguments import Arguments
from capyflash.doctor.examination import examine
from capyflash.flags.parser import installed_version


def doctor(arguments: Arguments) -> int:
    as_json, findings = arguments.flags["json"], []
    for finding in examine(arguments.flags.get("devices")):
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<9}{finding.check:<32}{finding.detail}", flush=True)
            if finding.fix:
                print(f"{'':<9}fix: {finding.fix}", flush=True)
    counts = Counter(finding.status for finding in findings)
    if as_json:
        checks = [asdict(finding) for finding in findings]
        print(
            json.dumps(
                {"version": installed_version(), "ok": not counts["failed"], "checks": checks}
            )
        )
    else:
        print("\n" + ", ".join(f"{count} {status}" for status, count in sorted(counts.items())))
    return int(counts["failed"] > 0)
