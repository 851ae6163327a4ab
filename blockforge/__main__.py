from blockforge.cli import main

raise SystemExit(main())
