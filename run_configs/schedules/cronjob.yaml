# kubectl apply -f cronjob.yaml, after setting the image and WORK_DIR. See docs/scheduling.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: recordmill-coordinates
data:
  job.yaml: |
    job: coordinates
    partition_volumes:
      - validation1:${WORK_DIR}/af.h5:af
    coordinate_output: ${WORK_DIR}/coords@8.gz
    margin: [24, 24, 24]
    max_shrink: 0.05
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: recordmill-coordinates
spec:
  schedule: "30 2 * * *"
  # An object store has no lock, so this is what keeps two runs apart.
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      podReplacementPolicy: Failed
      podFailurePolicy:
        rules:
          # Wrong usage will not mend itself.
          - action: FailJob
            onExitCodes:
              operator: In
              values: [2]
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: recordmill
              image: recordmill:0.3.0
              command: [recordmill]
              args: [run, /etc/recordmill/job.yaml, --keep_versions=7, --json]
              env:
                - name: WORK_DIR
                  value: s3://my-bucket/training
              envFrom:
                - secretRef:
                    name: aws-credentials
              resources:
                # The CPU limit sets the number of workers.
                limits:
                  cpu: "4"
                  memory: 4Gi
                  ephemeral-storage: 20Gi
              volumeMounts:
                - name: config
                  mountPath: /etc/recordmill
          volumes:
            - name: config
              configMap:
                name: recordmill-coordinates
