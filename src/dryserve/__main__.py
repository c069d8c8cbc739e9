from dryserve.cli.main import main

raise SystemExit(main())
